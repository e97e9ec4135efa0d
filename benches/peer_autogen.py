"""AutoGen's gRPC runtime. Usage: ADDRESS host | ADDRESS worker | ADDRESS COUNT IN_FLIGHT"""

import asyncio
import json
import statistics
import sys
import time
from dataclasses import dataclass

from autogen_core import AgentId, BaseAgent, MessageContext, try_get_known_serializers_for_type
from autogen_ext.runtimes.grpc import GrpcWorkerAgentRuntime, GrpcWorkerAgentRuntimeHost


@dataclass
class Parcel:
    text: str


class PassOn(BaseAgent):  # type: ignore[misc]
    async def on_message_impl(self, message: Parcel, ctx: MessageContext) -> Parcel:
        return message


async def ask(runtime: GrpcWorkerAgentRuntime, count: int, in_flight: int) -> None:
    parcel, numbers, times = Parcel("x" * 245), iter(range(count)), []

    async def keep_asking() -> None:
        for _ in numbers:
            sent = time.perf_counter()
            if await runtime.send_message(parcel, AgentId("pass", "default")) != parcel:
                raise SystemExit("a wrong result")
            times.append((time.perf_counter() - sent) * 1e3)

    began = time.perf_counter()
    await asyncio.gather(*(keep_asking() for _ in range(in_flight)))
    print(json.dumps({"per_second": count / (time.perf_counter() - began), "p50_ms": statistics.median(times)}))


async def main(address: str, role: str, in_flight: str = "1") -> None:
    if role == "host":
        host = GrpcWorkerAgentRuntimeHost(address)
        host.start()
        print("ready", flush=True)
        await host.stop_when_signal()
        return
    runtime = GrpcWorkerAgentRuntime(address)
    runtime.add_message_serializer(try_get_known_serializers_for_type(Parcel))
    await runtime.start()
    if role == "worker":
        await PassOn.register(runtime, "pass", lambda: PassOn("Passes a parcel on"))
        print("ready", flush=True)
        await runtime.stop_when_signal()
    else:
        await ask(runtime, int(role), int(in_flight))
        await runtime.stop()


asyncio.run(main(*sys.argv[1:]))
