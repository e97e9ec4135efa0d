"""Carries a graph's state from one run of a session to the next, as the task's turn."""

import base64
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from ..._values import Json, Permanent
from ._journal import Place
from ._log import require_version
from ._saver import Saver, config_of
from ._values import serialize

VERSION = 1
# The host's limit for a turn, less some room for what goes around the state.
MAX_STATE_BYTES = 4 * 1024 * 1024 - 1024
# The key of a checkpoint's metadata that marks it as the work of an earlier run.
IS_CARRIED = "muster_is_carried"


def as_turn(saver: Saver, thread: str) -> Json:
    """The latest state of the graph, and of each subgraph that keeps its own."""
    # The namespace of any other subgraph has the id of a node's task after a colon.
    places = [place for place in list(saver.journal.checkpoints) if place[0] == thread and ":" not in place[1]]
    kept = [
        [place[1], each.checkpoint, each.metadata, each.parent_config, each.pending_writes]
        for place in places
        for each in needed_checkpoints(saver, place)
    ]
    tag, data = serialize(saver.serde, kept)
    state = base64.b64encode(zlib.compress(data)).decode()
    turn = {"framework": "langgraph", "version": VERSION, "tag": tag, "state": state}
    if len(state) > MAX_STATE_BYTES:
        raise Permanent(
            f"the graph's state takes {len(state)} bytes when compressed, and a session keeps at most 4 MiB; "
            "have the graph trim or summarize its messages, or start a new session. The session is as it was before "
            "this run",
            code="limit",
        )
    return turn


def needed_checkpoints(saver: Saver, place: Place) -> Iterator[CheckpointTuple]:
    """The latest checkpoint, and the earlier ones from whose writes LangGraph rebuilds a `DeltaChannel`."""
    if (each := saver.get_tuple(config_of(place))) is None:
        return
    yield each._replace(pending_writes=[])
    missing = set(each.metadata.get("counters_since_delta_snapshot", ())) - set(each.checkpoint["channel_values"])
    while missing and each.parent_config and (each := saver.get_tuple(each.parent_config)):
        values = {name: value for name, value in each.checkpoint["channel_values"].items() if name in missing}
        writes = [write for write in each.pending_writes or () if write[1] in missing]
        each.checkpoint["channel_values"] = values
        yield each._replace(pending_writes=writes)
        missing -= set(values)


def restore(saver: Saver, thread: str, turn: Any) -> None:
    """Gives the saver what `as_turn` took from that of an earlier run."""
    if not isinstance(turn, dict) or turn.get("framework") != "langgraph":
        raise Permanent(
            "the session's last turn was not stored by a LangGraph graph, so the graph cannot go on from it; "
            "start a new session, or erase this one with `muster forget --session`"
        )
    require_version(turn, VERSION, "the session's state was")
    kept = saver.serde.loads_typed((turn["tag"], zlib.decompress(base64.b64decode(turn["state"]))))
    for namespace, checkpoint, metadata, parent, writes in reversed(kept):
        config = config_of((thread, namespace), parent and parent["configurable"]["checkpoint_id"])
        metadata[IS_CARRIED] = True
        stored = saver.record_checkpoint(config, checkpoint, metadata, checkpoint["channel_versions"])
        for position, (task, own) in enumerate(itertools.groupby(writes, key=lambda write: write[0])):
            saver.record_writes(stored, [(channel, value) for _, channel, value in own], task, f"{position:010}")
