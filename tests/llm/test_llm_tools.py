"""Tool calls and thinking in each family's notation, on scripted models."""

import json
from functools import cache
from itertools import pairwise

import jsonschema
import pytest

import rushlight
from rushlight.llm.chat import dialects
from rushlight.llm.chat.parser import Layout, Parser
from rushlight.llm.chat.response_template import ResponseTemplate
from rushlight.llm.chat.tools import read_tools
from tests.support.scripted import FAMILIES, scripted_llm

ASK = [{"role": "user", "content": "Hi"}]


def tool(name, required=(), *, strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


STRING = {"type": "string"}
TOOLS = [
    tool("find", ["city"], city=STRING, days={"type": "integer"}, tags={"type": "array", "items": STRING}),
    tool("find-all", code=STRING, exact={"type": "boolean"}),
]
FIND = ("find", {"city": 'Kö "ln"', "days": 2, "tags": ["a,b"]})
ALL = ("find-all", {"code": "007", "exact": True})
ONE, TWO = (json.dumps(arguments, ensure_ascii=False) for _, arguments in (FIND, ALL))
FIRST, SECOND = f'{{"name": "find", "arguments": {ONE}}}', f'{{"name": "find-all", "arguments": {TWO}}}'
HERMES = "<think>\nHm.\n</think>\n\nSure." + "".join(
    f"\n<tool_call>\n{x}\n</tool_call>" for x in (FIRST, SECOND)
)
XML = (
    'Hm.\n</think>\n\nSure.\n\n<tool_call>\n<function=find>\n<parameter=city>\nKö "ln"\n</parameter>\n'
    '<parameter=days>\n2\n</parameter>\n<parameter=tags>\n["a,b"]\n</parameter>\n</function>\n</tool_call>\n'
    "<tool_call>\n<function=find-all>\n<parameter=code>\n007\n</parameter>\n<parameter=exact>\nTrue\n"
    "</parameter>\n</function>\n</tool_call>"
)
GEMMA = (
    '<|channel>thought\nHm.<channel|>Sure.<|tool_call>call:find{city:<|"|>Kö "ln"<|"|>,days:2,'
    'tags:[<|"|>a,b<|"|>]}<tool_call|><|tool_call>call:find-all{code:<|"|>007<|"|>,exact:true}<tool_call|>'
)
PYTHON = (
    "Sure.<|tool_call_start|>[find(city='Kö \"ln\"', days=2, tags=['a,b']), "
    'find-all(code="007", exact=True)]<|tool_call_end|>'
)
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
# A family, what it writes, and the thinking, the answer and the calls in that.
REPLIES = [
    ("qwen3", HERMES, "Hm.", "Sure.", [FIND, ALL]),
    ("smollm3", HERMES, "Hm.", "Sure.", [FIND, ALL]),
    ("qwen3", f"<tool_call>{FIRST}", "", "", [FIND]),
    (
        "qwen3",
        '<tool_call>{"name": "find", "arguments": "{\\"city\\": \\"</tool_call>\\"}"}</tool_call>',
        "",
        "",
        [("find", {"city": "</tool_call>"})],
    ),
    ("qwen3", " Write <think> or <tool>.\n", "", " Write <think> or <tool>.\n", []),
    ("qwen3.5", XML, "Hm.", "Sure.", [FIND, ALL]),
    ("llama", f'{{"name": "find", "parameters": {ONE}}}', "", "", [FIND]),
    ("llama", f"<|python_tag|>{FIRST}; {SECOND}", "", "", [FIND, ALL]),
    ("llama", ' {"name": "Ann"}', "", ' {"name": "Ann"}', []),
    ("mistral", f"[TOOL_CALLS] [{FIRST}, {SECOND}]", "", "", [FIND, ALL]),
    (
        "ministral",
        f"[THINK]Hm.[/THINK]Sure.[TOOL_CALLS]find[ARGS]{ONE}[TOOL_CALLS]find-all[ARGS]{TWO}",
        "Hm.",
        "Sure.",
        [FIND, ALL],
    ),
    ("gemma4", GEMMA, "Hm.", "Sure.", [FIND, ALL]),
    (
        "gpt-oss",
        f"{ANALYSIS}<|channel|>commentary<|message|>Sure.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{ONE}",
        "Hm.",
        "Sure.",
        [FIND],
    ),
    ("gpt-oss", f"{ANALYSIS} to=functions.find<|channel|>commentary json<|message|>{ONE}", "Hm.", "", [FIND]),
    ("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>Rain.", "Hm.", "Rain.", []),
    ("lfm2", PYTHON, "", "Sure.", [FIND, ALL]),
    ("phi", f"<|tool_call|>[{FIRST}, {SECOND}]<|/tool_call|>", "", "", [FIND, ALL]),
    ("phi", f"Sure. functools[{FIRST}]", "", "Sure.", [FIND]),
    ("granite3", f"<|tool_call|>[{FIRST}, {SECOND}]", "", "", [FIND, ALL]),
]
CALLING = [family for family in FAMILIES if family != "plain"]
OFFERED = read_tools(TOOLS, None, None).offered


def calls_of(made):
    return [(call.name, call.arguments) for call in made]


def parsed(layout, pieces):
    parser, parts = Parser(layout), []
    for piece in pieces:
        parser.push(piece)
        parts.append(parser.take())
    parts.append(parser.take(is_final=True))
    calls = [call for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


def check_every_cut(layout, text, expected):
    assert parsed(layout, text) == expected
    for at in range(len(text) + 1):
        assert parsed(layout, [text[:at], text[at:]]) == expected, at


@pytest.mark.parametrize(("family", "text", "reasoning", "content", "calls"), REPLIES)
def test_a_reply_has_the_same_parts_whole_streamed_and_cut_anywhere(family, text, reasoning, content, calls):
    llm, expected = scripted_llm([text], family), (reasoning, content, calls)
    whole = llm.chat(ASK, tools=TOOLS)
    assert (whole.reasoning, whole.content, calls_of(whole.tool_calls)) == expected
    assert whole.finish_reason == ("tool_calls" if calls else "stop")
    assert whole.text == llm._source.tokenizer.decode(whole.tokens)

    deltas = list((stream := llm.stream(ASK, tools=TOOLS)).deltas())
    for field in ("text", "reasoning", "content"):
        assert "".join(getattr(delta, field) for delta in deltas) == getattr(whole, field)
    streamed = [call for delta in deltas for call in delta.tool_calls]
    assert calls_of(streamed) == calls
    assert [call.id for call in streamed] == [call.id for call in stream.completion.tool_calls]
    assert len({call.id for call in [*streamed, *whole.tool_calls] if len(call.id) == 9}) == 2 * len(calls)

    begun = "<think>" if family == "qwen3.5" else ""
    check_every_cut(Layout(llm._chat.dialect.all_regions, begun=begun, tools=OFFERED), text, expected)


@pytest.mark.parametrize(
    "text",
    [
        'A <tool_call>{"name": "find", "arguments": {"city": }}</tool_call> B',
        '<tool_call>{"name": "other", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "find", "city": "Rome"}</tool_call>',
        '<tool_call>{"name": "find", "arguments": {"days": NaN}}</tool_call>',
        '<tool_call>{"name": "find", "arguments": {"city": "\\ud800"}}</tool_call>',
        "<tool_call></tool_call><tool_call>",
    ],
)
def test_a_call_that_does_not_parse_stays_text(text):
    layout = Layout(dialects.HERMES.all_regions, tools=OFFERED)
    check_every_cut(layout, text, ("", text, []))
    check_every_cut(layout, f"{text}<tool_call>{FIRST}</tool_call>", ("", text, [FIND]))
    assert parsed(layout, [deep := "<tool_call>" + "[" * 5000]) == ("", deep, [])


def test_a_call_that_is_cut_short_or_was_not_asked_for_stays_text():
    llm = scripted_llm([text := f"<tool_call>{FIRST} </tool_call>"])
    cut = llm.chat(ASK, tools=TOOLS, max_tokens=1 + len(FIRST.encode()))
    assert (cut.content, cut.tool_calls, cut.finish_reason) == (f"<tool_call>{FIRST}", [], "length")
    assert llm.chat(ASK, tools=TOOLS, stop="days").content == text.partition("days")[0]
    for options in ({}, {"tools": []}, {"tools": TOOLS, "tool_choice": "none"}):
        assert llm.chat(ASK, **options).content == text
        assert "find" not in llm.prompts[-1]


FUNCTION = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
TAGS = r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"
GEMMA_JSON = {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}
THINKING = {"open": "<think>", "close": "</think>"}
RESPONSE_TEMPLATES = [
    (HERMES, THINKING, {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}),
    (
        f"<think>{XML}",
        THINKING,
        {"open_pattern": r"<tool_call>\s*<function=(?P<name>[^>]+)>", "close": "</tool_call>"}
        | {"content": "xml-inline", "content_args": {"tag_pattern": TAGS}, "transform": FUNCTION},
    ),
    (
        GEMMA,
        {"open": "<|channel>thought\n", "close": "<channel|>"},
        {"open_pattern": r"<\|tool_call>call:(?P<name>[\w-]+)", "close": "<tool_call|>"}
        | {"content": "json", "content_args": GEMMA_JSON, "transform": FUNCTION},
    ),
    (
        f"<think>Hm.</think>{PYTHON}",
        THINKING,
        {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list"}
        | {"transform_each": True, "transform": {"name": "{name}", "arguments": "{arguments}"}},
    ),
    (
        "<think>Hm.</think>Sure.@find-all\ncode: 007\nexact: true@@",
        THINKING,
        {"open_pattern": r"@(?P<name>[\w-]+)\n", "close": "@@", "content": "kv-lines", "transform": FUNCTION},
    ),
]


def response_template(thinking, calls):
    content = {"close_pattern": r"\s*</s>"}
    fields = {
        "thinking": thinking,
        "tool_calls": calls | {"repeats": "transform_each" not in calls},
        "content": content,
    }
    return {"start_anchor": "<turn>assistant\n", "fields": fields}


@pytest.mark.parametrize(("text", "thinking", "calls"), RESPONSE_TEMPLATES)
def test_a_response_template_is_read_as_transformers_reads_it(text, thinking, calls):
    from transformers.utils.chat_parsing import parse_response

    given, text = response_template(thinking, calls), text.replace("</tool_call>\n", "</tool_call>") + "</s>"
    prompt, text = f"<turn>user\nHi</s><turn>assistant\n{text[:7]}", text[7:]
    theirs = parse_response(text, given, prefix=prompt, tools=TOOLS)
    made = [call.get("function", call) for call in theirs["tool_calls"]]
    expected = theirs["thinking"], theirs["content"], [(call["name"], call["arguments"]) for call in made]
    assert ALL in expected[2]
    check_every_cut(ResponseTemplate(given).layout(prompt, OFFERED), text, expected)


def test_a_models_own_response_template_is_used_and_a_damaged_one_is_named():
    text, thinking, calls = RESPONSE_TEMPLATES[-1]
    llm = scripted_llm([text], "plain", response_template=response_template(thinking, calls))
    reply = llm.chat(ASK, tools=TOOLS)
    assert (reply.reasoning, reply.content, calls_of(reply.tool_calls)) == ("Hm.", "Sure.", [ALL])
    with pytest.raises(rushlight.Error, match="calls can only be read"):
        llm.stream(ASK, tools=TOOLS, tool_choice="required")
    damaged = response_template({"open_pattern": "("}, calls)
    with pytest.raises(rushlight.Error, match=r"response_template in tokenizer_config\.json"):
        scripted_llm([text], response_template=damaged).stream(ASK, tools=TOOLS)


@cache
def drawing(family):
    return scripted_llm([None], family)


PLACE = {
    "type": "object",
    "properties": {"name": STRING, "within": {"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}]}},
    "required": ["name"],
    "additionalProperties": False,
}
STRICT = [
    tool(
        "plan",
        ["unit", "to"],
        strict=True,
        note={"type": ["string", "null"]},
        unit={"enum": ["°C", "F", "1"]},
        to={"$ref": "#/$defs/place"},
        days={"type": "integer", "minimum": 1, "maximum": 9},
        stops={"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        **{"the words": {"type": "array", "items": STRING}},
    ),
    tool("plan_b", strict=True),
]
STRICT[0]["function"]["parameters"]["$defs"] = {"place": PLACE}


@pytest.mark.parametrize("family", CALLING)
def test_whatever_the_grammar_allows_is_a_valid_call(family):
    llm, schemas = drawing(family), {t["function"]["name"]: t["function"]["parameters"] for t in STRICT}
    options = {"tools": STRICT, "reasoning_effort": "none" if family == "smollm3" else None}
    required = llm.batch([ASK] * 10, tool_choice="required", **options)
    named = llm.batch([ASK] * 3, tool_choice={"type": "function", "function": {"name": "plan"}}, **options)
    for reply in (*required, *named):
        assert (reply.finish_reason, reply.content) == ("tool_calls", ""), reply.text
        for call in reply.tool_calls:
            jsonschema.validate(call.arguments, schemas[call.name] | {"additionalProperties": False})
    assert {call.name for reply in required for call in reply.tool_calls} == set(schemas)
    assert all([call.name for call in reply.tool_calls] == ["plan"] for reply in named)
    assert (max(len(reply.tool_calls) for reply in required) > 1) == (family not in ("llama", "gpt-oss"))


@pytest.mark.parametrize("family", ["qwen3", "smollm3", "gemma4", "ministral"])
def test_a_grammar_leaves_a_model_free_to_think_and_talk_before_it_calls(family):
    text = next(reply[1] for reply in REPLIES if reply[0] == family)
    llm, strict = scripted_llm([text, "No need."], family), [*TOOLS, tool("other", strict=True)]
    called, answered = llm.batch([ASK, ASK], tools=strict)
    assert (called.reasoning, called.content, calls_of(called.tool_calls)) == ("Hm.", "Sure.", [FIND, ALL])
    assert (answered.content, answered.finish_reason) == ("No need.", "stop")
    assert calls_of(llm.chat(ASK, tools=TOOLS, parallel_tool_calls=False).tool_calls) == [FIND]


@pytest.mark.parametrize(
    ("family", "thinking"),
    [
        ("qwen3", "<think>\nHm {\n</think>\n\n"),
        ("smollm3", "<think>\nHm {\n</think>\n\n"),
        ("qwen3.5", "Hm {\n</think>\n\n"),
        ("gemma4", "<|channel>thought\nHm {<channel|>"),
        ("gpt-oss", f"{ANALYSIS.replace('.', ' {')}<|channel|>final<|message|>"),
    ],
)
def test_a_format_begins_after_the_thinking(family, thinking):
    llm = scripted_llm([f"{thinking}Surely 42"], family)
    for format in ({"json_schema": {"enum": [7]}}, {"regex": "7"}, {"grammar": 'start: "7"'}):
        reply = llm.chat(ASK, **format)
        assert (reply.reasoning, reply.content, reply.finish_reason) == ("Hm {", "7", "stop")
        assert "Hm {" in llm._source.tokenizer.decode(reply.tokens[: reply.reasoning_tokens])
        assert reply.reasoning_tokens < len(reply.tokens)


def test_with_tools_and_a_format_a_reply_is_one_or_the_other():
    llm = scripted_llm([f"<tool_call>\n{FIRST}\n</tool_call>", "7"])
    called, answered = llm.batch([ASK, ASK], tools=TOOLS, json_schema={"const": 7})
    assert (calls_of(called.tool_calls), answered.content) == ([FIND], "7")


def test_reasoning_effort_reaches_the_template_and_none_ends_the_thinking():
    llm = scripted_llm(["Yes"], template="{{ enable_thinking }} {{ reasoning_effort }} <think>")
    assert [llm.chat(ASK, reasoning_effort=effort).content for effort in ("low", "none")] == ["", "Yes"]
    assert llm.prompts == ["True low <think>", "False none <think>\n</think>\n\n"]


def conversation_after(made):
    results = [{"role": "tool", "tool_call_id": f"id{i}", "content": f"result {i}"} for i in range(2)]
    return [*ASK, {"role": "assistant", "content": None, "tool_calls": made}, *results]


@pytest.mark.parametrize("family", CALLING)
def test_earlier_calls_and_their_results_reach_the_prompt(family):
    llm = drawing(family)
    openai = [
        {"id": f"id{i}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for i, (name, arguments) in enumerate([FIND, ALL])
    ]
    ours = [rushlight.llm.reply.ToolCall(f"id{i}", *call) for i, call in enumerate([FIND, ALL])]
    for made in (openai, ours):
        llm.chat(conversation_after(made), tools=TOOLS, max_tokens=1)
    assert (prompt := llm.prompts[-1]) == llm.prompts[-2]
    is_single = family in ("llama", "gpt-oss")
    order = [ONE, "result 0", TWO, "result 1"] if is_single else [ONE, TWO, "result 0", "result 1"]
    assert all(prompt.index(a) < prompt.index(b) for a, b in pairwise(order))


def test_phi_takes_its_tools_in_the_system_message():
    llm = scripted_llm([""], "phi", template="<|tool|>{{ messages[0].tools }}{{ messages[1].content }}")
    llm.chat(ASK, tools=[{"type": "function", "function": {"name": "now"}}])
    assert llm.prompts == ['<|tool|>[{"name": "now"}]Hi']


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("qwen3", {"tools": [tool(f"t{i}") for i in range(129)]}, "limit of 128"),
        ("qwen3", {"tools": [tool("t", a={"description": "x" * 400_000})]}, "limit of 400,000"),
        ("qwen3", {"tools": [*TOOLS, TOOLS[0]]}, "two named find"),
        ("qwen3", {"tools": [tool('a"b')]}, "names of up to 128"),
        ("qwen3", {"tools": [{"type": "web_search"}]}, "must each be like"),
        ("qwen3", {"tools": [print]}, "made of dicts"),
        ("qwen3", {"tool_choice": "required"}, "no tool in `tools`"),
        ("qwen3", {"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "asks for x"),
        ("qwen3", {"tools": TOOLS, "tool_choice": "any"}, 'must be "auto"'),
        ("qwen3", {"tools": [tool("t", strict=True, a={"uniqueItems": True})]}, "uniqueItems"),
        ("qwen3.5", {"tools": [tool("t", strict=True, a=STRING | {"pattern": "a"})]}, "t uses pattern"),
        ("qwen3", {"reasoning_effort": "max"}, "must be one of none"),
        ("plain", {"tools": TOOLS}, "way to call them is unknown"),
    ],
)
def test_bad_tools_are_refused_at_once(family, options, message):
    with pytest.raises(rushlight.Error, match=message):
        drawing(family).stream(ASK, **options)


def test_tools_are_refused_where_the_model_would_never_see_them():
    llm = scripted_llm([""], template="<tool_call>{{ messages[0].content }}")
    with pytest.raises(rushlight.Error, match="chat template has none"):
        llm.chat(ASK, tools=TOOLS)
    with pytest.raises(rushlight.Error, match="tools is for a conversation"):
        llm.generate("Hi", tools=TOOLS)


def test_a_tool_that_is_not_strict_may_have_keywords_that_cannot_be_enforced():
    loose = [tool("t", ["a"], a={"type": "array", "items": STRING | {"format": "path"}, "uniqueItems": True})]
    assert drawing("qwen3").chat(ASK, tools=loose, tool_choice="required").tool_calls[0].name == "t"
