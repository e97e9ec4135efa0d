"""The memory of an idle agent, and of a leader with many open runs."""

import json
import time

from bench import Bench
from rig import MANIFEST, until


def memory(bench: Bench) -> None:
    """`limits.memory` is raised, because the default budget would not admit 10,000 runs."""
    count = bench.sized(10_000)
    with bench.rig(manifest=f'{MANIFEST}limits.memory = "2GiB"\n') as rig:
        leader, agent = rig.leader(), rig.agent("pass")
        # With no replica at all, the runs would park.
        rig.agent("stuck")
        rig.load("submit", "stuck", count)

        def held() -> bool:
            agents = {agent["name"]: agent for agent in json.loads(rig.muster("agents", "--json"))["agents"]}
            return bool(agents["leader"]["running"] == sum(agents["stuck"]["lanes"].values()) == count)

        until(f"{count} runs are open", held, pause=1)
        time.sleep(5 * bench.size)
        bench.record(
            {"idle agent MiB": agent.resident_mib(), "leader MiB with 10,000 open runs": leader.resident_mib()}
        )
