"""Three steps on Temporal. Usage: ADDRESS worker | ADDRESS WORKFLOW COUNT IN_FLIGHT"""

import asyncio
import sys
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import PollerBehaviorAutoscaling, UnsandboxedWorkflowRunner, Worker
from timing import TEXT, time_in_flight

QUEUE = "bench"
TIMEOUT = timedelta(seconds=60)


@dataclass
class Parcel:
    text: str


@activity.defn  # type: ignore[untyped-decorator]
async def pass_on(parcel: Parcel) -> Parcel:
    return parcel


@workflow.defn
class ThreeActivities:
    @workflow.run  # type: ignore[untyped-decorator]
    async def run(self, parcel: Parcel) -> Parcel:
        for _ in range(3):
            parcel = await workflow.execute_activity(pass_on, parcel, start_to_close_timeout=TIMEOUT)
        return parcel


@workflow.defn
class ThreeLocalActivities:
    """These three are stored together at the end, so a crash repeats those that had ended."""

    @workflow.run  # type: ignore[untyped-decorator]
    async def run(self, parcel: Parcel) -> Parcel:
        for _ in range(3):
            parcel = await workflow.execute_local_activity(pass_on, parcel, start_to_close_timeout=TIMEOUT)
        return parcel


async def work(client: Client) -> None:
    worker = Worker(
        client,
        task_queue=QUEUE,
        workflows=[ThreeActivities, ThreeLocalActivities],
        activities=[pass_on],
        # The sandbox would import this file again for every workflow.
        workflow_runner=UnsandboxedWorkflowRunner(),
        workflow_task_poller_behavior=PollerBehaviorAutoscaling(),
        activity_task_poller_behavior=PollerBehaviorAutoscaling(),
    )
    print("ready", flush=True)
    await worker.run()


async def main(address: str, role: str, count: str = "1", in_flight: str = "1") -> None:
    client, parcel = await Client.connect(address), Parcel(TEXT)

    async def ask() -> Any:
        result = client.execute_workflow(role, parcel, id=str(uuid.uuid4()), task_queue=QUEUE, result_type=Parcel)
        return await asyncio.wait_for(result, TIMEOUT.total_seconds())

    if role == "worker":
        await work(client)
    else:
        await time_in_flight(ask, parcel, int(count), int(in_flight))


asyncio.run(main(*sys.argv[1:]))
