"""LangGraph's checkpointer interface, on a task's journal."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import PULL
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from ..._values import Json
from ._journal import Journal, Place

Writes = Sequence[tuple[str, Any]]


class Saver(BaseCheckpointSaver[int]):
    """Reads come from memory, and a write returns once it is durable. LangGraph may make shallow copies of it."""

    def __init__(self, journal: Journal) -> None:
        super().__init__(serde=JsonPlusSerializer(pickle_fallback=False))
        self.journal = journal

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        with self.journal.lock:
            checkpoints = self.journal.checkpoints[place_of(config)]
            entry = checkpoints.get(config["configurable"].get("checkpoint_id") or max(checkpoints, default=""))
        return None if entry is None else self.as_tuple(entry)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        given = config["configurable"] if config else {}
        wanted = {"thread": "thread_id", "namespace": "checkpoint_ns", "id": "checkpoint_id"}
        end = before["configurable"].get("checkpoint_id") if before else None

        def matches(entry: Json) -> bool:
            if any(given.get(key) is not None and entry[field] != str(given[key]) for field, key in wanted.items()):
                return False
            if end is not None and entry["id"] >= end:
                return False
            metadata = self.value(entry["metadata"])
            return all(metadata.get(key) == value for key, value in (filter or {}).items())

        with self.journal.lock:
            entries = [entry for each in self.journal.checkpoints.values() for entry in each.values()]
        entries.sort(key=lambda entry: str(entry["id"]), reverse=True)
        return itertools.islice((self.as_tuple(entry) for entry in entries if matches(entry)), limit)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        stored = self.record_checkpoint(config, checkpoint, metadata, new_versions)
        self.journal.log.flush().result()
        return stored

    def put_writes(self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = "") -> None:
        self.record_writes(config, writes, task_id, task_path)
        self.journal.log.flush().result()

    def delete_thread(self, thread_id: str) -> None:
        self.journal.record("delete", thread=str(thread_id))
        self.journal.log.flush().result()

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        for each in self.list(config, filter=filter, before=before, limit=limit):
            yield each

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        stored = self.record_checkpoint(config, checkpoint, metadata, new_versions)
        await asyncio.wrap_future(self.journal.log.flush())
        return stored

    async def aput_writes(self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = "") -> None:
        self.record_writes(config, writes, task_id, task_path)
        await asyncio.wrap_future(self.journal.log.flush())

    async def adelete_thread(self, thread_id: str) -> None:
        self.journal.record("delete", thread=str(thread_id))
        await asyncio.wrap_future(self.journal.log.flush())

    def record_checkpoint(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        thread, namespace = place = place_of(config)
        parent = config["configurable"].get("checkpoint_id")
        earlier = self.journal.checkpoints[place].get(parent or "", {}).get("channels", {})
        channels = {}
        for name, value in checkpoint["channel_values"].items():
            if name in earlier and name not in new_versions:
                channels[name] = earlier[name]
            elif type(value).__name__ == "_TranscriptWrite":
                # A `TranscriptChannel`, which older versions lack, gives only new messages. A list restores it.
                kept = self.value(earlier[name])[: value.base] if value.base else []
                channels[name] = self.add(kept + [entry.value for entry in value.entries], f"the state's `{name}`")
            else:
                channels[name] = self.add(value, f"the state's `{name}`")
        rest = {key: value for key, value in checkpoint.items() if key != "channel_values"}
        self.journal.record(
            "checkpoint",
            thread=thread,
            namespace=namespace,
            id=checkpoint["id"],
            parent=parent,
            channels=channels,
            rest=self.add(rest),
            metadata=self.add(metadata),
        )
        return config_of(place, checkpoint["id"])

    def record_writes(self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str) -> None:
        thread, namespace = place_of(config)
        kind, _, node = task_path.partition(", ")
        writer = f"the node `{node}`" if kind.endswith(PULL) else "a node"
        self.journal.record(
            "writes",
            thread=thread,
            namespace=namespace,
            checkpoint=config["configurable"]["checkpoint_id"],
            task=task_id,
            path=task_path,
            writes=[
                [WRITES_IDX_MAP.get(name, at), name, self.add(value, f"what {writer} wrote to `{name}`")]
                for at, (name, value) in enumerate(writes)
            ],
        )

    def as_tuple(self, entry: Json) -> CheckpointTuple:
        place = (entry["thread"], entry["namespace"])
        channels = {name: self.value(number) for name, number in entry["channels"].items()}
        with self.journal.lock:
            writes = sorted(self.journal.writes[place][entry["id"]].values())
        return CheckpointTuple(
            config=config_of(place, entry["id"]),
            checkpoint=self.value(entry["rest"]) | {"channel_values": channels},
            metadata=self.value(entry["metadata"]),
            parent_config=config_of(place, entry["parent"]) if entry["parent"] else None,
            pending_writes=[(write.task, write.channel, self.value(write.value)) for write in writes],
        )

    def add(self, value: object, origin: str = "the graph's checkpoint") -> int:
        return self.journal.add_value(self.serde, value, origin)

    def value(self, number: int) -> Any:
        return self.journal.values.get(self.serde, number)


def place_of(config: RunnableConfig) -> Place:
    return str(config["configurable"]["thread_id"]), config["configurable"].get("checkpoint_ns", "")


def config_of(place: Place, checkpoint_id: str | None = None) -> RunnableConfig:
    return {"configurable": {"thread_id": place[0], "checkpoint_ns": place[1], "checkpoint_id": checkpoint_id}}
