"""The agent `publish`, and its undo `retract`. A task may run twice, so doing either again does no harm."""

import hashlib
import sys
from pathlib import Path

from handoffs import Brief, Publication, Retraction

import muster

FOLDER = Path("published")


@muster.agent
def publish(task: muster.Task[Brief]) -> Publication:
    file = FOLDER / f"{hashlib.sha256(task.id.encode()).hexdigest()[:12]}.md"
    quotes = [f"> {note.quote}\n\nFrom `{note.section}`.\n" for note in task.input.notes]
    FOLDER.mkdir(exist_ok=True)
    file.write_text("\n".join([f"# {task.input.question}\n", *quotes]), encoding="utf-8")
    return Publication(str(file))


@muster.agent
def retract(task: muster.Task[Retraction]) -> None:
    (FOLDER / Path(task.input.output.file).name).unlink(missing_ok=True)


if __name__ == "__main__":
    {"publish": publish, "retract": retract}[sys.argv[1]].serve()
