"""OpenAI's Chat Completions as a model stub speaks it: what a request must be like, and the form of a reply."""

import json
import re
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ._arguments import by_annotations
from ._json import as_text, to_json
from ._values import Json

ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class ToolCall:
    """A scripted model's call of a tool. A team's model delegates by calling the tool that has the member's name."""

    name: str
    arguments: object = field(default_factory=dict)


@dataclass(frozen=True)
class ModelRequest:
    """One request to a model stub. `body` is its JSON, in the form of OpenAI's Chat Completions."""

    body: Json

    @property
    def messages(self) -> list[Json]:
        """The conversation, with the system message. Each has a `role` and a `content`."""
        return list(self.body["messages"])

    @property
    def text(self) -> str:
        """The text of the last message, which is the user's or a tool's result."""
        content = self.messages[-1].get("content") or ""
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)

    @property
    def tools(self) -> list[str]:
        """The names of the tools that are offered."""
        return [tool["function"]["name"] for tool in self.body.get("tools") or ()]


class Refused(Exception):
    """A real server would not take this request, or could not give this reply."""


def read_request(data: bytes) -> ModelRequest:
    try:
        request = ModelRequest(json.loads(data))
        if not request.body["model"] or not request.messages:
            raise Refused("a request needs a `model` and at least one message")
        check_messages(request.messages)
        for name in request.tools:
            if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) or request.tools.count(name) > 1:
                raise Refused(f"the name of the tool {name!r} is invalid, or is used twice")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise Refused(f"the body is not a request of Chat Completions ({error!r})") from None
    return request


def check_messages(messages: list[Json]) -> None:
    open_calls: list[str] = []
    for message in messages:
        if message["role"] not in ROLES:
            raise Refused(f"a message has the unknown role {message['role']!r}")
        if message["role"] == "tool":
            if message["tool_call_id"] not in open_calls:
                raise Refused(f"the result for {message['tool_call_id']!r} follows no tool call with that id")
            open_calls.remove(message["tool_call_id"])
        elif open_calls:
            break
        else:
            open_calls = [call["id"] for call in message.get("tool_calls") or ()]
    if open_calls:
        raise Refused(f"the tool call {open_calls[0]!r} is not followed by its result")


class Turn:
    """A scripted reply to one request."""

    def __init__(self, reply: object, request: ModelRequest) -> None:
        parts = list(reply) if isinstance(reply, list | tuple) else [reply]
        calls = [part for part in parts if isinstance(part, ToolCall)]
        if reply is None:
            raise Refused("the reply is None; give text, a `ToolCall` or a structured answer")
        check_calls(calls, request)
        texts = [part for part in parts if not isinstance(part, ToolCall)] if calls else [reply]
        self.text = "".join(as_written(part) for part in texts)
        self.calls = [
            {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": {"name": call.name, "arguments": as_written(call.arguments)},
            }
            for call in calls
        ]
        self.finish_reason = "tool_calls" if calls else "stop"
        self.head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.body["model"]}
        read = count_tokens(json.dumps([request.messages, request.body.get("tools")]))
        written = count_tokens(self.text + "".join(as_written(call.arguments) for call in calls))
        self.usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": self.text}
        if self.calls:
            message |= {"content": self.text or None, "tool_calls": self.calls}
        choice = {"index": 0, "message": message, "finish_reason": self.finish_reason}
        return {**self.head, "object": "chat.completion", "choices": [choice], "usage": self.usage}

    def chunks(self, *, has_usage: bool) -> Iterator[Json]:
        """The events of a stream, with one for each word."""
        head = {**self.head, "object": "chat.completion.chunk"}
        deltas: list[Json] = [{"role": "assistant"}]
        deltas += [{"content": word} for word in re.findall(r"\S+\s*|\s+", self.text)]
        deltas += [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(self.calls)]
        for delta in deltas:
            yield {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": self.finish_reason}]}
        if has_usage:
            yield {**head, "choices": [], "usage": self.usage}


def check_calls(calls: list[ToolCall], request: ModelRequest) -> None:
    choice = request.body.get("tool_choice")
    offered = [choice["function"]["name"]] if isinstance(choice, dict) else request.tools
    names = ", ".join(offered) or "none"
    for call in calls:
        if call.name not in offered:
            raise Refused(f"the script calls `{call.name}`, which was not offered; the request offers: {names}")
        if choice == "none":
            raise Refused(f"the script calls `{call.name}`, but this request allows only an answer")
    if not calls and (choice == "required" or isinstance(choice, dict)):
        raise Refused(f"the script answers, but this request demands a `ToolCall` of one of: {names}")


def as_written(value: Any) -> str:
    """A string is sent as it is, so that a test can also script JSON that is malformed."""
    return value if isinstance(value, str) else as_text(to_json(value, by_type=by_annotations))


def count_tokens(text: str) -> int:
    return max(1, len(text.encode()) // 4)
