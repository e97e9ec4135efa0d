"""Makes each call of a chat model a checkpoint, with its text and its usage.

LangChain's callbacks can watch a call but cannot answer it, so this wraps the methods of `BaseChatModel`. Each call
first waits for the log: its key comes from the graph's last checkpoint, which LangGraph may not have waited for.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterator
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.constants import TAG_NOSTREAM

from ..._values import Json
from ._execution import EXECUTION, Execution, setting
from ._log import within_limit
from ._text import Listener, mended
from ._values import pack, unpack

PREFIX = "langgraph model "


class ModelCall:
    """One call, whose checkpoint is called `name`."""

    def __init__(self, execution: Execution, key: str, run_manager: Any) -> None:
        self.execution, self.name, self.run_manager = execution, PREFIX + key, run_manager
        self.listener = Listener(execution.stream)
        self.is_streamed = execution.streams and run_manager is not None and TAG_NOSTREAM not in run_manager.tags

    def prepare(self, model: BaseChatModel) -> BaseChatModel:
        if not self.is_streamed:
            return model
        self.run_manager.handlers = [*self.run_manager.handlers, self.listener]
        # With a `base_url`, ChatOpenAI leaves this unset, and a streamed answer then comes without its usage.
        if getattr(model, "stream_usage", False) is None:
            return model.model_copy(update={"stream_usage": True})
        return model

    def as_json(self, result: ChatResult) -> Json:
        """Call it inside the checkpoint's work, so that the usage and the text are stored with it."""
        for each in result.generations:
            for field in vars(each.message).keys() & {"content", "tool_calls", "additional_kwargs"}:
                setattr(each.message, field, mended(getattr(each.message, field)))
        message = result.generations[0].message
        usage = getattr(message, "usage_metadata", None) or {}
        self.execution.task.record_usage(
            input_tokens=usage.get("input_tokens") or 0, output_tokens=usage.get("output_tokens") or 0
        )
        text = self.listener.finish(str(message.text) if self.is_streamed else "")
        generations = [[each.message, each.generation_info] for each in result.generations]
        return {"result": list(pack(self.execution.serde, [generations, result.llm_output])), **text}

    def result(self, stored: Json) -> ChatResult:
        self.execution.stream.note_finished(self.name, stored)
        generations, output = unpack(self.execution.serde, *stored["result"])
        return ChatResult(
            generations=[ChatGeneration(message=message, generation_info=info) for message, info in generations],
            llm_output=output,
        )


@contextlib.contextmanager
def model_call(
    execution: Execution, model: BaseChatModel, messages: list[BaseMessage], run_manager: Any, options: Json
) -> Iterator[ModelCall]:
    described = model._get_ls_params(**options)
    with execution.call_key([type(model).__name__, described, messages, options]) as key:
        call = ModelCall(execution, key, run_manager)
        try:
            # A model that passes the call on to another model must not be counted twice.
            with setting(EXECUTION, None), within_limit(lambda: "the answer of a model"):
                yield call
        except Exception as error:
            # It goes on as it is, since the graph may catch it by its type.
            execution.model_errors.append(error)
            raise
        finally:
            execution.stream.release(call.listener)


def resend_text(execution: Execution) -> None:
    """Sends the text of finished calls that was still waiting for the stream when the task last stopped."""
    for name, stored in execution.log.recalled.items():
        if name.startswith(PREFIX):
            execution.stream.note_finished(name, stored)


def as_chunk(message: BaseMessage) -> AIMessageChunk:
    fields = {name: value for name, value in message if name not in ("type", "chunk_position")}
    return AIMessageChunk(**fields, chunk_position="last")


def wrap_models() -> None:
    plain_generate, plain_agenerate = BaseChatModel._generate_with_cache, BaseChatModel._agenerate_with_cache
    plain_stream, plain_astream = BaseChatModel.stream, BaseChatModel.astream

    @functools.wraps(plain_generate)
    def generate(model: Any, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any) -> ChatResult:
        if (execution := EXECUTION.get()) is None:
            return plain_generate(model, messages, stop, run_manager, **options)
        with model_call(execution, model, messages, run_manager, {"stop": stop, **options}) as call:

            def work() -> Json:
                return call.as_json(plain_generate(call.prepare(model), messages, stop, run_manager, **options))

            execution.log.flush().result()
            return call.result(execution.blocking.once(call.name, work))

    @functools.wraps(plain_agenerate)
    async def agenerate(
        model: Any, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        if (execution := EXECUTION.get()) is None:
            return await plain_agenerate(model, messages, stop, run_manager, **options)
        with model_call(execution, model, messages, run_manager, {"stop": stop, **options}) as call:

            async def work() -> Json:
                return call.as_json(await plain_agenerate(call.prepare(model), messages, stop, run_manager, **options))

            await asyncio.wrap_future(execution.log.flush())
            return call.result(await execution.task.once(call.name, work))

    # A node that streams gets the stored answer as one chunk, so that it sees the same the first time as in a replay.
    @functools.wraps(plain_stream)
    def stream(model: Any, input: Any, config: Any = None, **options: Any) -> Iterator[AIMessageChunk]:
        if EXECUTION.get() is None:
            yield from plain_stream(model, input, config, **options)
        else:
            yield as_chunk(model.invoke(input, config, **options))

    @functools.wraps(plain_astream)
    def astream(model: Any, input: Any, config: Any = None, **options: Any) -> AsyncIterator[AIMessageChunk]:
        async def whole() -> AsyncIterator[AIMessageChunk]:
            yield as_chunk(await model.ainvoke(input, config, **options))

        return plain_astream(model, input, config, **options) if EXECUTION.get() is None else whole()

    wrappers = {"_generate_with_cache": generate, "_agenerate_with_cache": agenerate}
    for name, wrapper in (wrappers | {"stream": stream, "astream": astream}).items():
        setattr(BaseChatModel, name, wrapper)
