"""AutoGen's gRPC runtime. Usage: ADDRESS host | ADDRESS worker | ADDRESS COUNT IN_FLIGHT"""

import asyncio
import sys
from dataclasses import dataclass

from autogen_core import AgentId, BaseAgent, MessageContext, try_get_known_serializers_for_type
from autogen_ext.runtimes.grpc import GrpcWorkerAgentRuntime, GrpcWorkerAgentRuntimeHost
from timing import TEXT, time_in_flight


@dataclass
class Parcel:
    text: str


class PassOn(BaseAgent):  # type: ignore[misc]
    async def on_message_impl(self, message: Parcel, ctx: MessageContext) -> Parcel:
        return message


async def ask(runtime: GrpcWorkerAgentRuntime, count: int, in_flight: int) -> None:
    parcel = Parcel(TEXT)
    await time_in_flight(lambda: runtime.send_message(parcel, AgentId("pass", "default")), parcel, count, in_flight)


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
