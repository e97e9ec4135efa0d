"""An agent that speaks the wire protocol itself, with none of Muster's code. It upper-cases a string.

Usage: peer.py SYSTEM AGENT, in the project's folder, with NATS_URL and MUSTER_KEY_FILE set.
"""

import asyncio
import hashlib
import json
import os
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import nats
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.errors import APIError, NotFoundError
from wire import FRAME, RECORD, Identity, Refused, token

Frame = dict[str, Any]
CLOCK_SKEW = 300
INLINE = 16 * 1024
CHUNK = 512 * 1024


def now() -> int:
    return time.time_ns() // 1000


def uuid7() -> str:
    raw = bytearray((now() // 1000).to_bytes(6, "big") + os.urandom(10))
    raw[6] = raw[6] & 0x0F | 0x70
    raw[8] = raw[8] & 0x3F | 0x80
    return str(uuid.UUID(bytes=bytes(raw)))


class Peer:
    def __init__(self, broker: Client, system: str, me: Identity) -> None:
        self.broker, self.system, self.me = broker, system, me
        self.js = broker.jetstream()
        self.replica = uuid.uuid4().hex[:8]
        self.held: list[str] = []

    def subject(self, *parts: str) -> str:
        return ".".join(["muster", self.system, *map(token, parts)])

    def stream(self, name: str) -> str:
        return f"muster_{self.system}_{name}"

    def frame(self, subject: str, method: str, body: Frame, task: Frame) -> bytes:
        copied = {key: task.get(key) for key in ("root_id", "run_id", "task_id", "attempt", "session_id")}
        head = {"message_id": uuid7(), "schema_version": "1.0.0", "method": method, "timestamp": now()}
        return self.me.seal(FRAME, subject, {**head, **copied, "from": self.me.name, "to": "leader", "body": body})

    def record(self, subject: str, record: Any) -> bytes:
        return self.me.seal(RECORD, subject, {"format": 1, "record": record})

    async def beat(self) -> None:
        subject = self.subject("presence", self.me.name, self.replica)
        while True:
            body = {"replica": self.replica, "slots": 1, "running": len(self.held), "held": self.held}
            await self.broker.publish(subject, self.frame(subject, "HEARTBEAT", body, {}))
            await asyncio.sleep(1)

    async def serve(self) -> None:
        stream, consumer = self.stream("inbox"), f"{self.me.name}~any"
        while True:
            try:
                await self.js.consumer_info(stream, consumer)
                break
            except NotFoundError:
                await asyncio.sleep(0.1)
        lane = await self.js.pull_subscribe_bind(consumer, stream)
        while True:
            try:
                (message,) = await lane.fetch(1, timeout=1)
            except TimeoutError:
                continue
            try:
                await self.attempt(self.admit(message))
            except Refused as refusal:
                await self.bury(message, str(refusal))
            await message.ack_sync()

    def admit(self, message: Msg) -> Frame:
        signer, task = self.me.open(FRAME, message.subject, message.data)
        if (signer, task["from"], task["to"], task["method"]) != ("leader", "leader", self.me.name, "TASK"):
            raise Refused("not_allowed")
        if abs(task["timestamp"] / 1e6 - message.metadata.timestamp.timestamp()) > CLOCK_SKEW:
            raise Refused("stale")
        return {**task, "root_id": task.get("root_id") or task["run_id"]}

    async def bury(self, message: Msg, cause: str) -> None:
        letter = {"id": uuid7(), "timestamp": now(), "by": self.me.name, "subject": message.subject, "cause": cause}
        letter |= {"detail": "refused by the peer", "size": len(message.data), "excerpt": message.data[:2048].hex()}
        subject = self.subject("dead", self.me.name, str(letter["id"]))
        await self.js.publish(subject, self.record(subject, letter))

    async def attempt(self, task: Frame) -> None:
        place = (task["root_id"], task["run_id"], self.me.name)
        slot = self.subject("result", *place, task["task_id"], str(task["attempt"]))
        if await self.vacancy(slot) is None:
            return
        self.held = [f"{task['task_id']}.{task['attempt']}"]
        live = self.subject("live", *place)
        await self.broker.publish(live, self.frame(live, "ACK", {"replica": self.replica}, task))
        text = await self.load(task["root_id"], task["body"]["input"])
        if isinstance(text, str):
            body = {"status": "complete", "confidence": 0.75, "output": await self.store(task["root_id"], text.upper())}
        else:
            body = {"status": "failed", "error": {"class": "permanent", "message": "the peer takes a string"}}
        while (sequence := await self.vacancy(slot)) is not None:
            try:
                expected = {"Nats-Expected-Last-Subject-Sequence": str(sequence)}
                await self.js.publish(slot, self.frame(slot, "RESULT", body, task), headers=expected)
                break
            except APIError as error:
                if error.err_code != 10071:
                    raise
        self.held = []

    async def vacancy(self, slot: str) -> int | None:
        """Returns the sequence to write after, or None if a valid frame has the slot."""
        try:
            found = await self.js.get_last_msg(self.stream("result"), slot)
            signer, frame = self.me.open(FRAME, slot, found.data or b"")
        except NotFoundError:
            return 0
        except Refused:
            return found.seq
        return None if (signer, frame["method"]) in ((self.me.name, "RESULT"), ("leader", "CANCEL")) else found.seq

    async def load(self, root: str, payload: Frame) -> Any:
        if "blob" not in payload:
            return payload["value"]
        blob, text, number = payload["blob"], b"", 0
        while len(text) < blob["size"]:
            subject = self.subject("blob", root, blob["digest"], str(number))
            chunk = await self.js.get_last_msg(self.stream("blob"), subject)
            text += self.me.open(RECORD, subject, chunk.data or b"")[1]["record"]
            number += 1
        if hashlib.sha256(text).hexdigest() != blob["digest"]:
            raise Refused("unreadable")
        return json.loads(text)

    async def store(self, root: str, value: Any) -> Frame:
        text = json.dumps(value).encode()
        if len(text) <= INLINE:
            return {"value": value}
        digest = hashlib.sha256(text).hexdigest()
        for number, start in enumerate(range(0, len(text), CHUNK)):
            subject = self.subject("blob", root, digest, str(number))
            await self.js.publish(subject, self.record(subject, text[start : start + CHUNK]))
        return {"blob": {"digest": digest, "size": len(text)}}


async def main(system: str, agent: str) -> None:
    me = Identity(agent, Path(os.environ["MUSTER_KEY_FILE"]), Path("identities.toml"))
    peer = Peer(await nats.connect(os.environ["NATS_URL"]), system, me)
    await asyncio.gather(peer.beat(), peer.serve())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
