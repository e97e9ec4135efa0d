"""Adam searches, and tells Eve what he has found. What she makes of it is up to her."""

import world

import muster


@muster.agent
def search(task: muster.Task[str]) -> str:
    words = task.input.lower().replace(".", " ").replace("?", " ").split()
    wanted = next((word for word in words if word in ("water", "fruit", "rock")), None)
    if wanted is None:
        raise muster.Permanent("Adam can look for water, fruit or rock")
    for place, thing, steps in world.explore("adam"):
        if thing == wanted:
            message = task.talk("eve", f"There is {thing} at {place}.", after_ticks=1)
            return f"Found {thing} at {place}, {steps} steps away. Eve will hear of it at tick {message.deliver_tick}."
    return f"Found no {wanted}."


if __name__ == "__main__":
    search.serve()
