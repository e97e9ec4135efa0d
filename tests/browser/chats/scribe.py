"""Stands for an agent of a framework: it streams, counts tokens and calls a tool. It fails if it is told to."""

from typing import Any

import muster


@muster.agent
def scribe(task: muster.Task[Any]) -> str:
    print(f"writing {task.input}")
    if "fail" in task.input:
        raise ValueError(task.input)
    task.emit(f"Draft of {task.input}")
    task.record_usage(input_tokens=70, output_tokens=7)
    return str(task.call("check", "echo", "Is it right?"))


if __name__ == "__main__":
    scribe.serve()
