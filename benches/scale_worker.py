"""The Python agent of scale.py. It returns its input, and in a session it counts the turns."""

from typing import Any

import muster


@muster.agent
def echo(task: muster.Task[Any]) -> Any:
    if task.session_id is None:
        return task.input
    task.session_state["turns"] = task.session_state.get("turns", 0) + 1
    return task.session_state["turns"]


if __name__ == "__main__":
    echo.serve()
