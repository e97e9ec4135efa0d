"""Records whether a tool call has begun to run or was deferred, so that a replay takes it the same way.

Pydantic AI decides that anew in each replay, in a tool's definition, a validator, a hook, a toolset or the tool itself.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import RunContext

from ..._branches import restore
from ..._values import Json
from .._journal import Key, current_scope

Call = tuple[str, str]
"""The run's step, and the call's id. Some models use the same ids in each step."""


def call_of(ctx: RunContext[Any], call_id: str | None = None) -> Call:
    return str(ctx.run_step), call_id or ctx.tool_call_id or ""


@dataclass
class Plans:
    """The calls of one run. A call goes through a round for each time that it is deferred, and each has its records."""

    rounds: Counter[Call] = field(default_factory=Counter)
    entered: set[Key] = field(default_factory=set)
    """The rounds that have reached their tool in this replay."""
    waved_through: set[Call] = field(default_factory=set)
    """Calls that began before the rule that now defers them. They pass as approved, though nobody has approved them."""
    answers: dict[Call, Any] = field(default_factory=dict)
    """The results of calls that were external when they were made, and now wait for an approval instead."""

    def key(self, kind: str, call: Call) -> Key:
        return kind, *call, str(self.rounds[call])

    async def begin(self, call: Call) -> None:
        self.entered.add(self.key("tool", call))
        await current_scope().fix(self.key("begun", call), True)

    async def deferral(self, call: Call) -> Json | None:
        found: Json | None = await current_scope().peek(self.key("deferred", call))
        return found

    async def result(self, call: Call) -> Json | None:
        """The tool's stored outcome. This also replays what it did through its task, unless that has happened."""
        scope, key = current_scope(), self.key("tool", call)
        stored: Json | None = await scope.peek(key)
        if stored is not None and key not in self.entered:
            self.entered.add(key)
            await scope.fix(key, stored)
        return stored

    async def defer(self, call: Call, wanted: Json) -> Json | None:
        """How the call was deferred the first time, which ends the round. None if it was let through instead."""
        scope = current_scope()
        if await self.deferral(call) is None and await self.was_let_through(call):
            return None
        recorded: Json = await scope.fix(self.key("deferred", call), wanted)
        await self.result(call)
        self.rounds[call] += 1
        self.waved_through.discard(call)
        return recorded

    async def was_let_through(self, call: Call) -> bool:
        scope, key = current_scope(), self.key("tool", call)
        if key in self.entered or not await scope.peek(self.key("begun", call)):
            return False
        return (await scope.peek(key) or {}).get("kind") not in ("approval_required", "call_deferred")


PLANS: ContextVar[Plans] = ContextVar("muster_plans")


@contextlib.contextmanager
def planning() -> Iterator[Plans]:
    """Gives the run inside it plans of its own."""
    token = PLANS.set(plans := Plans())
    try:
        yield plans
    finally:
        restore(PLANS, token)
