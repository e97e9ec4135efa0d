"""`muster.testing.ModelStub` on its own, against OpenAI's client."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai
import pytest

import muster
from muster.testing import ModelStub, ToolCall

USER = {"role": "user", "content": "Hello"}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
CALLING = {"role": "assistant", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "seen"}


def connect(model: ModelStub) -> openai.OpenAI:
    return openai.OpenAI(base_url=model.url, api_key="none", max_retries=0)


def test_text_streams_word_by_word_and_loses_nothing() -> None:
    text = "  Grüße,\n\ndear \U0001f600  world "
    with ModelStub([text]) as model, connect(model) as client:
        options = {"include_usage": True}
        chunks = list(client.chat.completions.create(model="m", messages=[USER], stream=True, stream_options=options))
    words = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices and chunk.choices[0].delta.content]
    assert "".join(words) == text and len(words) == 5
    assert chunks[-1].usage.completion_tokens == len(text.encode()) // 4


def test_tool_calls_are_the_same_whole_and_streamed() -> None:
    reply = ["Let me see.", ToolCall("look", {"at": 1}), ToolCall("look", "{broken")]
    with ModelStub([reply, reply]) as model, connect(model) as client:
        whole = client.chat.completions.create(model="m", messages=[USER, CALLING, RESULT], tools=TOOLS)
        with client.chat.completions.stream(model="m", messages=[USER], tools=TOOLS) as stream:
            streamed = stream.get_final_completion()
    for choice in (whole.choices[0], streamed.choices[0]):
        assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
        assert [call.function.arguments for call in choice.message.tool_calls] == ['{"at":1}', "{broken"]
    assert [request.text for request in model.requests] == ["seen", "Hello"]


@pytest.mark.parametrize(
    ("reply", "asked", "message"),
    [
        ("Hi", {"messages": [USER, CALLING]}, "'c1' is not followed by its result"),
        ("Hi", {"messages": [USER, CALLING, USER, RESULT]}, "'c1' is not followed by its result"),
        ("Hi", {"messages": [USER, CALLING, RESULT, RESULT]}, "follows no tool call"),
        ("Hi", {"messages": []}, "at least one message"),
        ("Hi", {"messages": ["Hello"]}, "not a request of Chat Completions"),
        ("Hi", {"tools": TOOLS * 2}, "is used twice"),
        ("Hi", {"tools": TOOLS, "tool_choice": "required"}, "demands a `ToolCall` of one of: look"),
        (ToolCall("look"), {}, "not offered"),
        (ToolCall("look"), {"tools": TOOLS, "tool_choice": "none"}, "allows only an answer"),
    ],
)
def test_it_refuses_what_a_real_server_does(reply: object, asked: dict[str, Any], message: str) -> None:
    model = ModelStub([reply])
    with (
        pytest.raises(AssertionError, match=message),
        model,
        connect(model) as client,
        pytest.raises(openai.BadRequestError),
    ):
        client.chat.completions.create(**{"model": "m", "messages": [USER], **asked})


def test_another_api_is_named_as_the_cause() -> None:
    with pytest.raises(AssertionError, match="only Chat Completions"), ModelStub() as model, connect(model) as client:
        client.responses.create(model="m", input="Hello")


def test_a_scripted_failure_is_no_mistake_but_an_exception_is() -> None:
    with ModelStub([muster.Retryable("busy"), muster.Permanent("too long")]) as model, connect(model) as client:
        for error, message in [(openai.InternalServerError, "busy"), (openai.BadRequestError, "too long")]:
            with pytest.raises(error, match=message):
                client.chat.completions.create(model="m", messages=[USER])
    with pytest.raises(ZeroDivisionError), ModelStub(lambda _: 1 / 0) as model, connect(model) as client:
        client.chat.completions.create(model="m", messages=[USER])


def test_parallel_requests_each_get_one_reply() -> None:
    replies = [str(number) for number in range(100)]
    with ModelStub(replies) as model, connect(model) as client, ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(lambda _: client.chat.completions.create(model="m", messages=[USER]), replies))
    assert sorted(answer.choices[0].message.content for answer in answers) == sorted(replies)
