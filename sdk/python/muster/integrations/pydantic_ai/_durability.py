"""Muster as one of Pydantic AI's engines for durable execution."""

import contextlib
import copy
import functools
import json
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pydantic_ai import Agent, DeferredToolRequests, ModelRetry, RunContext, ToolFailed, durable_exec
from pydantic_ai._output import types_from_output_spec
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.exceptions import ToolFailedError, ToolRetryError, UserError
from pydantic_ai.messages import (
    AgentStreamEvent,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ToolCallPart,
)
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.toolsets import AbstractToolset, ExternalToolset, WrapperToolset
from pydantic_core import to_jsonable_python

from ..._branches import OWNER, restore
from ..._values import Permanent
from .._journal import SCOPE, Key, current_scope
from ._deferred import AsPlanned, Deferred
from ._plans import PLANS, call_of, planning

Body = Callable[[], Awaitable[object]]
WRITE: ContextVar[Callable[[str], None] | None] = ContextVar("muster_write", default=None)


@functools.cache
def checkpoint_runs() -> None:
    """Wraps `Agent.iter`, which every kind of run goes through. Outside a task, the wrapper does nothing.

    A tool may run any agent that it can import, so there is no other place to reach them all.
    """
    plain_iter: Callable[..., Any] = Agent.iter

    @functools.wraps(plain_iter)
    def iter(agent: Agent[Any, Any], *arguments: Any, **options: Any) -> Any:
        return (plain_iter if SCOPE.get() is None else checkpointed_iter)(agent, *arguments, **options)

    @contextlib.asynccontextmanager
    async def checkpointed_iter(agent: Agent[Any, Any], user_prompt: Any = None, **options: Any) -> AsyncIterator[Any]:
        prompt = json.dumps(to_jsonable_python(user_prompt, bytes_mode="base64", serialize_unknown=True))
        with current_scope().run(agent.name or "", prompt).entered() as scope, planning() as plans:
            waits = scope.depth == 1 or not hands_back_deferred_calls(options.get("output_type") or agent.output_type)
            people = Deferred(plans) if waits else None
            capabilities: list[Any] = [AsPlanned(plans, people), *(options.get("capabilities") or ())]
            if Durability.from_agent(agent) is None:
                capabilities.append(Durability(streams=scope.streams))
            if people is not None:
                capabilities.append(people)
            options |= {"capabilities": capabilities, "infer_name": False}
            async with plain_iter(agent, user_prompt, **options) as run:
                yield run

    Agent.iter = iter  # type: ignore[method-assign, assignment]


def hands_back_deferred_calls(output_type: Any) -> bool:
    """If so, the tool that runs the agent expects to resolve them itself."""
    return DeferredToolRequests in types_from_output_spec(output_type)


class Durability(durable_exec.BaseDurabilityCapability[Any]):
    """Runs each model request and each tool call as a checkpoint of the current scope.

    Other engines run their units in other processes, and so need a name or an id for each agent, toolset and model.
    The overrides of private methods below lift those demands, which an existing agent seldom meets.
    """

    engine_spec = durable_exec.DurabilityEngineSpec(
        engine_name="Muster",
        durable_unit_noun="checkpoint",
        durable_container_noun="task",
        codec=durable_exec.JSON_CODEC,
        serialization_failure=lambda error: Permanent(f"a result cannot be kept as JSON: {error}"),
    )

    def __init__(self, *, streams: bool = False) -> None:
        super().__init__(name="agent", event_stream_handler=write_text if streams else None)
        self.failed_calls: set[Key] = set()

    @property
    def in_durable_context(self) -> bool:
        return SCOPE.get() is not None

    def get_durable_operation_backend(self) -> "Backend":
        return Backend(self.failed_calls)

    def get_default_run_id(self) -> str | None:
        scope = SCOPE.get()
        return None if scope is None else f"{scope.journal.task.id}/{scope.name}"

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return durable_exec.conversation_id_from_run_id(run_id) if self.in_durable_context else None

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        def wrap(leaf: Any) -> AbstractToolset[Any]:
            return leaf if isinstance(leaf, ExternalToolset) else Checkpointed(leaf, self._build_function_toolset)

        return toolset.visit_and_replace(wrap)

    async def wrap_tool_execute(self, ctx: RunContext[Any], *, call: ToolCallPart, **rest: Any) -> Any:
        """If a hook turns a tool's exception into an answer for the model, that answer becomes the checkpoint."""
        key = PLANS.get().key("tool", call_of(ctx, call.tool_call_id))

        async def keep(outcome: dict[str, Any]) -> None:
            async def given() -> object:
                return to_jsonable_python(outcome, bytes_mode="base64", serialize_unknown=True)

            if key in self.failed_calls:
                self.failed_calls.remove(key)
                await current_scope().step(key, given, tool=call.tool_name)

        try:
            result = await super().wrap_tool_execute(ctx, call=call, **rest)
        except (ModelRetry, ToolRetryError) as retry:
            await keep({"kind": "model_retry", "message": str(retry)})
            raise
        except (ToolFailed, ToolFailedError) as failure:
            await keep({"kind": "tool_failed", "message": str(failure)})
            raise
        await keep({"kind": "tool_return", "result": result})
        return result

    def _bind_to_agent(self, agent: AbstractAgent[Any, Any]) -> None:
        """`get_wrapper_toolset` wraps the toolsets of each run."""

    def _bind_models(self, agent: AbstractAgent[Any, Any]) -> None:
        if agent.model is not None:
            super()._bind_models(agent)

    def _find_model_id(self, model: Model) -> str | None:
        try:
            return super()._find_model_id(model)
        except UserError:
            self.register_model(str(id(model)), model)
            return str(id(model))


@dataclass
class Checkpointed(WrapperToolset[Any]):
    """A toolset of any kind. It lists its tools as usual, also in a replay."""

    make_durable: Callable[[Any], AbstractToolset[Any]]

    async def call_tool(self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: Any) -> Any:
        await PLANS.get().begin(call_of(ctx))
        if call_of(ctx) in PLANS.get().waved_through:
            ctx = copy.copy(ctx)
            ctx.tool_call_approved = False
        # `wrapped` may be replaced for each run and each step.
        return await self.make_durable(self.wrapped).call_tool(name, tool_args, ctx, tool)

    async def __aenter__(self) -> "Checkpointed":
        # Other tasks may come to share its connection, such as an MCP session.
        with apart_from_the_job():
            return await super().__aenter__()

    async def for_run_step(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        # A dynamic toolset connects here.
        with apart_from_the_job():
            return await super().for_run_step(ctx)


@contextlib.contextmanager
def apart_from_the_job() -> Iterator[None]:
    """The asyncio tasks that start in here neither keep the job alive nor end with it."""
    token = OWNER.set(None)
    try:
        yield
    finally:
        restore(OWNER, token)


class Backend(durable_exec.JournalCallableOperationBackend[None]):
    def __init__(self, failed_calls: set[Key]) -> None:
        config = durable_exec.RoleBasedOperationConfig(model=None, event=None, capability=None, tool=None)
        super().__init__(agent_name="agent", config=config)
        self.failed_calls = failed_calls

    async def execute(
        self,
        *,
        operation_id: durable_exec.DurableOperationId,
        name: str,
        body: Body,
        cache_key: tuple[object, ...],
        config: None,
    ) -> object:
        scope = current_scope()
        ctx = next((each for each in cache_key if isinstance(each, RunContext)), None)
        call_id = (ctx and ctx.tool_call_id) or ""
        match operation_id:
            case durable_exec.EventStreamHandlerId():
                return await body()
            case durable_exec.ModelRequestId() | durable_exec.ModelCompactMessagesId():
                return await scope.model(functools.partial(request, body, is_text=answers_in_text(cache_key)))
            case durable_exec.ToolsetCallToolId():
                assert ctx is not None
                key = PLANS.get().key("tool", call_of(ctx))
                self.failed_calls.add(key)
                result = await scope.step(key, body, tool=ctx.tool_name)
                self.failed_calls.discard(key)
                return result
            case durable_exec.CapabilityOperationId():
                return await scope.step(
                    ("capability", operation_id.capability_id, operation_id.operation, call_id), body
                )
            case _:
                return await scope.step(("other", type(operation_id).__name__), body)


def answers_in_text(cache_key: tuple[object, ...]) -> bool:
    """Whether the model's text is for people, and not the JSON of a structured output."""
    for each in cache_key:
        if isinstance(each, ModelRequestParameters):
            return each.output_mode not in ("native", "prompted")
    return False


async def request(body: Body, *, is_text: bool) -> object:
    scope = current_scope()
    token = WRITE.set(scope.writer() if is_text else None)
    try:
        payload: Any = await body()
    finally:
        restore(WRITE, token)
    response = durable_exec.JSON_CODEC.load(ModelResponse, payload.get("response", payload))
    usage = response.usage
    # A poll of a request that runs in the background is no call of its own.
    if response.state != "suspended" or usage.has_values():
        scope.journal.task.record_usage(
            input_tokens=usage.input_tokens, output_tokens=usage.output_tokens, cost=cost_of(response)
        )
    return payload


def cost_of(response: ModelResponse) -> float | None:
    if response.usage.cost is not None:
        return float(response.usage.cost)
    try:
        return float(response.cost().total_price)
    except Exception:
        # The model has no known price. Whatever else goes wrong here must not lose a paid answer.
        return None


async def write_text(_: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
    write = WRITE.get()
    async for event in events:
        if write and isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
            write(event.part.content)
        elif write and isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
            write(event.delta.content_delta)
