"""The workflow: search, read what was found, follow its leads, and publish if a person agrees."""

import asyncio
import re

from handoffs import Brief, Hits, Note, Publication, Query, Question, Reading, Verdict

import muster

FILLER = """a an and are as at be by can do does for from happen happens how i if in is it its my of on or that the
    to what when where which who why with you"""
RELEVANT = 0.35
MAX_LEADS = 4


@muster.agent
async def research(task: muster.AsyncTask[Question]) -> Brief:
    brief = await investigate(task)
    if not brief.notes:
        return brief

    verdict = await task.ask("approve", "Publish this brief?", of=Verdict, show=brief, timeout="3d")
    if verdict is None or not verdict.publish:
        return brief
    publication = await task.call("publish", "publish", brief, of=Publication, undo="retract")

    # If the run fails or is cancelled from here on, the leader calls `retract`.
    ended = await task.first(
        "objections", task.wait_for("objection", of=str), task.sleep("no-objection", task.config["objections"])
    )
    if ended.name == "objection":
        raise muster.Permanent(f"someone has objected: {ended.value}", code="objection")
    brief.file = publication.file
    return brief


async def investigate(task: muster.AsyncTask[Question]) -> Brief:
    """Each round reads the leads of the last one, and searches for the words that no relevant note has yet.

    A replay starts here again. It takes the same turns, since they depend only on the results of operations.
    """
    filler = FILLER.split()
    words = [word for word in dict.fromkeys(re.findall(r"\w+", task.input.text.lower())) if word not in filler]
    brief = Brief(task.input.text, notes=[], rounds=[], not_found=words)
    read: list[str] = []
    leads: list[str] = []
    searched: list[str] = []
    for number in range(1, task.config["rounds"] + 1):
        hits = Hits([])
        if brief.not_found and brief.not_found != searched:
            searched = brief.not_found
            hits = await task.call(f"search {number}", "search", Query(searched, skip=read), of=Hits)
        sections = [each for each in dict.fromkeys(hits.sections + leads) if each not in read]
        if not sections:
            break
        task.emit(f"Round {number}: {', '.join(sections)}\n")
        notes = await asyncio.gather(
            *(
                task.call(f"read {number}.{n}", "read", Reading(each, words), of=Note)
                for n, each in enumerate(sections, 1)
            )
        )
        relevant = [note for note in notes if note.relevance >= RELEVANT]
        read += sections
        leads = [lead for note in relevant for lead in note.leads if lead not in read][:MAX_LEADS]
        brief.rounds.append(sections)
        brief.notes += relevant
        brief.not_found = [word for word in brief.not_found if all(word not in note.words for note in relevant)]
    brief.notes.sort(key=lambda note: -note.relevance)
    return brief


if __name__ == "__main__":
    research.serve()
