"""Keeps the operations that nodes and tools ask for, such as `current_task().call(…)`, matched with their records.

The host tells equal operations apart by counting them from the handler's top. A graph does not start from its top: it
skips finished nodes, and runs an interrupted node twice. So an operation that has ended is noted in the journal. Each
start of the task asks for the noted ones again, and a node that repeats one is given its outcome.
"""

from typing import Any

from ..._async_branches import AsyncBranches
from ..._failure import UnreadableResult
from ..._task import AsyncTask
from ..._values import CallFailed, Json
from ._execution import EXECUTION, node_attempt
from ._journal import Journal


class Operations:
    """Make one for each job, before the graph runs."""

    def __init__(self, task: AsyncTask[Any]) -> None:
        assert isinstance(task._branches, AsyncBranches)
        self.plain_perform = task._branches.perform
        self.outcomes: dict[str, Any] = {}
        vars(task._branches)["perform"] = self.perform

    async def replay(self, journal: Journal) -> None:
        for key, entry in journal.operations.items():
            await self.settle(key, entry["method"], entry["params"])

    async def perform(self, method: str, params: Json) -> Any:
        if (execution := EXECUTION.get()) is None:
            return await self.plain_perform(method, params)
        with execution.call_key([method, params], attempt=node_attempt()) as key:
            await self.settle(key, method, params)
            if key not in execution.journal.operations:
                execution.journal.record("operation", key=key, method=method, params=params)
        if isinstance(outcome := self.outcomes[key], Exception):
            raise outcome
        return outcome

    async def settle(self, key: str, method: str, params: Json) -> None:
        if key not in self.outcomes:
            try:
                self.outcomes[key] = await self.plain_perform(method, params)
            except (CallFailed, UnreadableResult) as failure:
                self.outcomes[key] = failure
