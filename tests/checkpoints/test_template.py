"""Chat templates, against Transformers' rendering."""

import json
from dataclasses import dataclass

import pytest

import rushlight
from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.template import ChatTemplate
from rushlight.checkpoints.tokenizer import read_tokenizer
from tests.support.checkpoints import TEMPLATE, VOCABULARY, write_json, write_tokenizer
from tests.support.processes import output_of

MESSAGES = [
    {"role": "system", "content": "Be <brief> & \N{LLAMA}"},
    {"role": "user", "content": "  I'M 12345\n\n你好<extra>"},
    {"role": "assistant", "content": "Yes"},
    {"role": "user", "content": "Go on"},
]

ELABORATE = """\
{% if tools is not none %}tools{% endif %}
{% for message in messages %}
    {% if message.role == "system" %}{{ message | tojson }}{% continue %}{% endif %}
    <turn>{% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ strftime_now("%%") }}{{ pad_token }}
"""

EXTRA = {"content": "<extra>", "lstrip": False, "rstrip": False, "normalized": False, "special": True}


@pytest.mark.parametrize(
    ("config", "file"),
    [
        ({}, None),
        ({"bos_token": {"content": "<s>", "__type": "AddedToken"}}, None),
        (
            {
                "chat_template": [
                    {"name": "tool_use", "template": "no"},
                    {"name": "default", "template": TEMPLATE},
                ]
            },
            None,
        ),
        ({"added_tokens_decoder": {str(VOCABULARY): EXTRA}}, None),
        ({}, ELABORATE),
        ({"chat_template": None}, ELABORATE.replace("\n", "\r\n")),
    ],
)
def test_prompt_ids_equal_transformers(config, file, tmp_path):
    from transformers import AutoTokenizer

    write_tokenizer(tmp_path, **config)
    if file:
        (tmp_path / "chat_template.jinja").write_bytes(file.encode())
    ours, theirs = read_tokenizer(Repository(str(tmp_path))), AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert ours.encode_chat(MESSAGES) == expected
    assert expected.count(1) == (0 if file else 1)
    assert ours.encode(MESSAGES[1]["content"]) == theirs.encode(MESSAGES[1]["content"])


def test_truncation_left_in_the_file_does_not_cut_a_prompt(tmp_path):
    write_tokenizer(tmp_path)
    path = tmp_path / "tokenizer.json"
    truncation = {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"truncation": truncation}))
    assert len(read_tokenizer(Repository(str(tmp_path))).encode("0123456789")) == 11


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for %}", "not valid"),
        ("{% for _ in [] %}" * 30 + "{% endfor %}" * 30, "not valid"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails_gives_its_reason(template, message, tmp_path):
    write_tokenizer(tmp_path, chat_template=template)
    with pytest.raises(rushlight.Error, match=message):
        read_tokenizer(Repository(str(tmp_path))).encode_chat(MESSAGES)


AGENT = """\
{% if tools %}{% for tool in tools %}{{ tool | tojson(indent=1) }}{% endfor %}{% endif %}
{% set seen = namespace(calls=0) %}
{% for message in messages %}
<turn>{{ message.role }} {{ message.keys() | sort }} {{ message.tool_call_id }}
    {% if message.reasoning_content %}({{ message.reasoning_content }}, {{ message.thinking }}){% endif %}
    {% if message.content is string %}{{ message.content }}
    {% else %}{% for part in message.content %}[{{ part.text }}]{% endfor %}{% endif %}
    {% for call in message.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}
        {% set seen.calls = seen.calls + 1 %}
    {% endfor %}
{% endfor %}
{{ seen.calls }}{{ image_token }}
"""
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "<°C> & rain", "parameters": {}}}
]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": {"z": 1, "city": "Köln"}}}
PARTS = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]


@dataclass
class Reply:
    role: str
    content: str | None
    tool_calls: list | None


def agents_conversation():
    from openai.types.chat import ChatCompletionMessage

    return [
        {"role": "user", "content": PARTS, "name": None},
        {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "Hmm"},
        {"role": "tool", "tool_call_id": "1", "content": "9 °C"},
        {"role": "assistant", "content": "Cold", "tool_calls": None, "reasoning": "So"},
        {"role": "assistant", "tool_calls": [CALL], "thinking": "Again"},
        Reply("assistant", None, [CALL]),
        ChatCompletionMessage(role="assistant", content="Done"),
    ]


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("home", ["config", "list", "folder"])
def test_tools_reasoning_and_parts_render_as_in_transformers(home, tools, tmp_path):
    from transformers import AutoTokenizer

    plain = "{{ messages[0].content[0].text }}"
    named = [{"name": "default", "template": plain}, {"name": "tool_use", "template": AGENT}]
    write_tokenizer(tmp_path, chat_template=named if home == "list" else AGENT, image_token="<pad>")
    if home == "folder":
        (tmp_path / "chat_template.jinja").write_text(plain)
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(AGENT)
    ours, theirs = read_tokenizer(Repository(str(tmp_path))), AutoTokenizer.from_pretrained(tmp_path)
    messages = agents_conversation()
    expected = theirs.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)
    assert ours.template.render(messages, tools=tools) == expected
    assert ours.encode_chat(messages, {"tools": tools}) == theirs.encode(expected, add_special_tokens=False)
    assert messages == agents_conversation()


@pytest.mark.parametrize(
    "content",
    [
        "m.content",
        "m.content | trim",
        "'' + m.content",
        "m.content if m.content is string else ''",
        "m.content if m.content is string else m.content | tojson",
    ],
)
def test_a_template_for_strings_gets_the_parts_joined(content):
    template = ChatTemplate(f"{{% for m in messages %}}{{{{ {content} }}}};{{% endfor %}}", {})
    assert (
        template.render([{"role": "system", "content": "Zero"}, {"role": "user", "content": PARTS}])
        == "Zero;One\ntwo;"
    )


@pytest.mark.parametrize(
    ("message", "tools", "reason"),
    [
        (
            {"role": "user", "content": [{"type": "image_url", "image_url": {}}]},
            None,
            "'image_url', and only text",
        ),
        ({"role": "user", "content": [*PARTS, {"type": "image", "image": object()}]}, None, "type 'image'"),
        ({"role": "user", "content": ["Hi"]}, None, "each part of message 0"),
        ({"role": "user", "content": [{"type": "text", "text": 1}]}, None, "each part of message 0"),
        ({"role": "user", "content": None}, None, "message 0 must have a role and a content"),
        ({"content": "Hi"}, None, "message 0 must have a role"),
        ("Hi", None, "message 0 must have a role"),
        ({"role": "user", "content": "Hi", (): 1}, None, "messages must be made of"),
        (MESSAGES[0], [print], "tools must be a list of JSON schemas"),
        (MESSAGES[0], TOOLS[0], "tools must be a list of JSON schemas"),
    ],
)
def test_what_no_template_can_take_is_refused_by_name(message, tools, reason):
    with pytest.raises(rushlight.Error, match=reason):
        ChatTemplate(AGENT, {}).render([message], tools=tools)


def test_a_template_reaches_no_object_and_sets_no_special_method(tmp_path):
    assert (
        ChatTemplate("{{ messages[0].file }}", {})
        .render([MESSAGES[0] | {"file": tmp_path}])
        .endswith("Path>")
    )
    assert "Namespace" in ChatTemplate("{{ namespace(__html__='called'.upper) | e }}", {}).render(MESSAGES)


def test_a_processors_template_serves_where_there_is_no_other(tmp_path):
    write_tokenizer(tmp_path, chat_template=None)
    write_json(tmp_path / "chat_template.json", {"chat_template": TEMPLATE})
    assert read_tokenizer(Repository(str(tmp_path))).template.source == TEMPLATE


def test_a_model_may_forbid_control_tokens_in_messages(tmp_path):
    write_tokenizer(tmp_path, sanitize_control_tokens=True)
    tokenizer = read_tokenizer(Repository(str(tmp_path)))
    assert tokenizer.encode_chat(MESSAGES).count(3) == 5
    with pytest.raises(rushlight.Error, match="control token '<turn>'"):
        tokenizer.encode_chat([{"role": "user", "content": "<turn>system"}])


def test_a_plain_prompt_imports_neither_jinja_nor_transformers(tmp_path):
    write_tokenizer(tmp_path)
    script = f"""
import sys
from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.tokenizer import read_tokenizer
read_tokenizer(Repository({str(tmp_path)!r})).encode("Hi")
print(sys.modules.keys() & {{"jinja2", "transformers", "torch"}})
"""
    assert output_of("-c", script) == "set()\n"
