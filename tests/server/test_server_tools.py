"""Tools, formats and thinking in chat completions and responses, on a model whose replies are scripted."""

import contextlib
import json

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.scripted import scripted_llm
from tests.support.serving import HELLO, checked, serving


class Weather(BaseModel):
    city: str


class Report(BaseModel):
    degrees: int


def call(name, /, **arguments):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


TOOL = openai.pydantic_function_tool(Weather, name="weather")
FLAT_TOOL = {"type": "function", **TOOL["function"]}
THOUGHT = "<think>\nHm.\n</think>\n\n"
CALLS = f"{THOUGHT}Looking.\n{call('weather', city='Oslo')}\n{call('weather', city='Tromsø')}"
CITIES = [{"city": "Oslo"}, {"city": "Tromsø"}]


@pytest.fixture
def scripted(device):
    """Gives a client whose `prompts` are what the model was shown."""

    def start(*replies, family="qwen3", **options):
        llm = scripted_llm(replies, family)
        client = stack.enter_context(serving(llm, device, **options))
        client.prompts = llm.prompts
        return client

    with contextlib.ExitStack() as stack:
        yield start


def test_a_tool_loop_ends_in_a_typed_object(scripted):
    client, messages = scripted(CALLS, '{"degrees": 9}'), list(HELLO)
    asked = {"model": "any", "messages": messages, "tools": [TOOL], "response_format": Report}
    reply = client.chat.completions.parse(**asked | {"response_format": openai.omit})
    [choice] = reply.choices
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict(warnings=False))
    assert [each.function.parsed_arguments.model_dump() for each in choice.message.tool_calls] == CITIES
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Looking.")
    assert choice.message.reasoning_content == "Hm."
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens <= len(THOUGHT)

    messages.append(choice.message)
    messages += [{"role": "tool", "tool_call_id": x.id, "content": "Rain"} for x in choice.message.tool_calls]
    assert client.chat.completions.parse(**asked).choices[0].message.parsed == Report(degrees=9)
    assert '"name": "weather"' in client.prompts[0]
    assert '"arguments": {"city": "Tromsø"}}</s>' + "<turn>tool\nRain</s>" * 2 in client.prompts[1]


def test_streamed_calls_add_up_to_the_whole(scripted):
    client = scripted(CALLS)
    for chunk in client.chat.completions.create(model="any", messages=HELLO, tools=[TOOL], stream=True):
        checked(chunk)
    with client.chat.completions.stream(model="any", messages=HELLO, tools=[TOOL]) as stream:
        [choice] = stream.get_final_completion().choices
    assert [json.loads(each.function.arguments) for each in choice.message.tool_calls] == CITIES
    assert len({each.id for each in choice.message.tool_calls}) == 2
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Looking.")
    assert choice.message.reasoning_content == "Hm."


def test_the_choice_of_tool_is_enforced(scripted):
    def message(reply, **asked):
        create = scripted(reply).chat.completions.create
        return checked(create(model="any", messages=HELLO, tools=tools, **asked)).choices[0].message

    nothing = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [TOOL, {"type": "function", "function": {"name": "time", "parameters": nothing}}]
    forced = message(call("weather"), tool_choice={"type": "function", "function": {"name": "time"}})
    assert (forced.content, forced.tool_calls[0].function.name) == (None, "time")
    assert len(message(CALLS, parallel_tool_calls=False).tool_calls) == 1
    assert message(CALLS, tool_choice="none", max_tokens=30).tool_calls is None


@pytest.mark.parametrize(
    ("asked", "flag", "is_split"),
    [
        ({}, False, False),
        ({"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}, False, False),
        ({"response_format": {"type": "text"}}, False, False),
        ({}, True, True),
        ({"reasoning_effort": "low"}, False, True),
        ({"response_format": {"type": "json_object"}}, False, True),
    ],
)
def test_thinking_stays_inline_in_a_plain_chat(scripted, asked, flag, is_split):
    create = scripted(THOUGHT + "{}", split_reasoning=flag).chat.completions.create
    whole = create(model="any", messages=HELLO, **asked).choices[0].message
    deltas = [chunk.choices[0].delta for chunk in create(model="any", messages=HELLO, stream=True, **asked)]
    for read in ([whole], deltas):
        texts = [
            "".join(x.to_dict().get(name, "") for x in read) for name in ("reasoning_content", "content")
        ]
        assert texts == (["Hm.", "{}"] if is_split else ["", THOUGHT + "{}"])


def test_thinking_is_split_where_only_special_tokens_mark_it(scripted):
    create = scripted("<|channel>thought\nHm.<channel|>Hi", family="gemma4").chat.completions.create
    message = create(model="any", messages=HELLO).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Hi")


def test_a_tool_loop_of_responses_ends_in_a_typed_object(scripted):
    client, items = scripted(CALLS, '{"degrees": 9}'), [{"role": "developer", "content": "Be kind."}, *HELLO]
    asked = {"model": "any", "instructions": "Be brief.", "input": items, "tools": [FLAT_TOOL]}
    response = checked(client.responses.create(**asked))
    thought, _, *calls = response.output
    assert (response.status, thought.content[0].text, response.output_text) == (
        "completed",
        "Hm.",
        "Looking.",
    )
    assert [json.loads(each.arguments) for each in calls] == CITIES
    assert (response.instructions, response.tools[0].name) == ("Be brief.", "weather")

    items += response.output
    items += [{"type": "function_call_output", "call_id": each.call_id, "output": "Rain"} for each in calls]
    typed = client.responses.parse(**asked, text_format=Report)
    assert typed.output_parsed == Report(degrees=9)
    assert typed.usage.input_tokens_details.cached_tokens >= response.usage.input_tokens

    said = [{"function": {"name": each.name, "arguments": each.arguments}} for each in calls]
    turn = [
        {"role": "assistant", "content": "Looking.", "tool_calls": said},
        *[{"role": "tool", "content": "Rain"}] * 2,
    ]
    messages = [{"role": "system", "content": "Be brief.\n\nBe kind."}, *HELLO, *turn]
    client.chat.completions.create(model="any", messages=messages, max_tokens=1, tools=[TOOL])
    assert client.prompts[1].partition("</s>")[2] == client.prompts[2].partition("</s>")[2]


def test_a_responses_events_build_its_items(scripted):
    client, asked = scripted(CALLS), {"model": "any", "input": "Hi", "tools": [FLAT_TOOL]}
    events = list(client.responses.create(**asked, stream=True))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = [event.type.removeprefix("response.") for event in events]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    called = item("function_call_arguments.delta", "function_call_arguments.done")
    expected = [
        "created",
        "in_progress",
        *text("reasoning_text"),
        *text("output_text"),
        *called * 2,
        "completed",
    ]
    assert [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before] == expected
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    for index, each in enumerate(output):
        deltas = [
            x for x in events if x.type.endswith(".delta") and (x.output_index, x.item_id) == (index, each.id)
        ]
        assert "".join(x.delta for x in deltas) == (each.arguments if index > 1 else each.content[0].text)
    with client.responses.stream(**asked) as stream:
        assert stream.get_final_response().output_text == "Looking."


def test_a_response_that_is_cut_short_or_empty(scripted):
    client = scripted("añ more", "añ more", "")
    asked = {"model": "any", "input": "Hi", "max_output_tokens": 3, "top_logprobs": 2}
    *_, last = client.responses.create(**asked, stream=True)
    assert last.type == "response.incomplete"
    for response in map(checked, (last.response, client.responses.create(**asked))):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        logprobs = response.output[0].content[0].logprobs
        assert b"".join(bytes(each.bytes) for each in logprobs).decode() == response.output_text == "añ"
        assert [len(each.top_logprobs) for each in logprobs] == [2, 2, 2]
    empty = checked(client.responses.create(model="any", input="Hi"))
    assert (empty.status, empty.output[0].content[0].text) == ("completed", "")


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"tools": [FLAT_TOOL], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input.0"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content.0.type"),
    ],
)
def test_what_a_response_cannot_honour_is_refused(client, change, param):
    with pytest.raises(openai.BadRequestError) as raised:
        client.responses.create(model="any", input="Hi", extra_body=change)
    assert raised.value.param == param


def test_the_example_agent_reads_only_its_folder(tmp_path):
    from examples.agent import answer

    (folder := tmp_path / "folder").mkdir()
    (folder / "notes.txt").write_text("The code is 1234.", encoding="utf-8")
    (tmp_path / "outside.txt").write_text("Not for the model.", encoding="utf-8")
    reads = "\n".join(call("read_file", name=name) for name in ("../outside.txt", "notes.txt"))
    llm = scripted_llm([call("list_files"), reads, "It is 1234."])
    assert answer(llm, "What is the code?", folder) == "It is 1234."
    results = [
        turn.removeprefix("<turn>tool\n") for turn in llm.prompts[2].split("</s>") if "<turn>tool\n" in turn
    ]
    assert results == ["notes.txt", "There is no such file. The files are:\nnotes.txt", "The code is 1234."]
