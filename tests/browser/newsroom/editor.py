"""Makes as many operations as its input says, and then waits for a signal."""

import asyncio

import muster


@muster.agent
async def editor(task: muster.AsyncTask[int]) -> object:
    await task.call("check", "checker", "a claim")
    await asyncio.gather(*(task.sleep(f"pause-{number}", "1ms") for number in range(task.input)))
    return await task.wait_for("print")


editor.serve()
