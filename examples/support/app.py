"""The customers' chat page. Start it with `uvicorn app:app`, while `muster dev` runs.

It stores nothing: a customer's conversation is the runs of their session. Muster's own API grants everything, so
browsers never reach it, and these routes decide what a customer may see and do.
"""

import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID

from fastapi import Cookie, Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

import muster
from muster.client import (
    ClientError,
    Conflict,
    InvalidRequest,
    NotFound,
    ProgressEvent,
    Report,
    ResetEvent,
    Unavailable,
)

NO_MUSTER = "Muster does not answer. Start `muster dev`. If it is not on port 7700, give this app its MUSTER_URL."
NO_DESK = "The desk is not running. If it has no model yet, copy .env.example to .env, and set MUSTER_MODEL there."

app = FastAPI(title="Support desk")
client = muster.AsyncClient(timeout=10)


def current_customer(customer: Annotated[str, Cookie()] = "") -> str:
    """THIS IS NO LOGIN: it believes the cookie, so anybody can be any customer. Put your own check here."""
    if customer not in ("ada", "grace"):
        raise HTTPException(401, "Please sign in.")
    return customer


Customer = Annotated[str, Depends(current_customer)]


async def own_run(run_id: str, customer: Customer) -> Report:
    """Every route that names a run gets it from here. Another customer's run looks like one that does not exist."""
    try:
        report = await client.run(run_id).report()
        if report.session_id == customer and report.target in ("desk", "follow_up"):
            return report
    except (NotFound, InvalidRequest):
        pass
    raise HTTPException(404, "There is no such message.")


OwnRun = Annotated[Report, Depends(own_run)]
Text = Annotated[str, Field(min_length=1, max_length=4000)]


class Message(BaseModel):
    id: UUID
    text: Text


class Answer(BaseModel):
    question: str
    text: Text


@app.post("/api/turns")
async def send(message: Message, customer: Customer) -> dict[str, Any]:
    # With these ids, a request that comes twice starts each run once.
    run_id = f"{customer}-{message.id}"
    run = await client.start("desk", message.text, session=customer, id=run_id)
    await client.start("follow_up", session=customer, id=f"{run_id}-follow-up")
    return as_turn(await run.report())


@app.post("/api/turns/{run_id}/answer")
async def answer(reply: Answer, report: OwnRun) -> dict[str, Any]:
    if not any(wait.id == reply.question and wait.kind == "question" for wait in report.waiting):
        raise HTTPException(409, "That question is not open.")
    return as_turn(await client.answer(reply.question, reply.text, by=report.session_id))


@app.post("/api/turns/{run_id}/cancel")
async def cancel(report: OwnRun) -> dict[str, Any]:
    if not report.waiting:
        raise HTTPException(409, "It is too late to cancel that.")
    return as_turn(await client.run(report.run_id).cancel("the customer withdrew it"))


@app.get("/api/turns")
async def conversation(customer: Customer) -> dict[str, Any]:
    messages = client.list(session=customer, target="desk", limit=20)
    follow_ups = client.list(session=customer, target="follow_up", status="complete", limit=20)
    turns = [(run.created_at, run.run_id) async for run in messages]
    turns += [(run.updated_at, run.run_id) async for run in follow_ups]
    has_desk = any(agent.name == "desk" and agent.alive for agent in await client.agents())
    return {"turns": [run_id for _, run_id in sorted(turns)[-20:]], "problem": "" if has_desk else NO_DESK}


@app.get("/api/turns/{run_id}")
async def turn(report: OwnRun) -> dict[str, Any]:
    return as_turn(report)


@app.get("/api/turns/{run_id}/events", response_class=EventSourceResponse)
async def events(report: OwnRun) -> AsyncIterator[ServerSentEvent]:
    """Streams the desk's text from its start, and the turn whenever that changes."""
    run, shown = client.run(report.run_id), None
    # If Muster is away for long, the stream ends, and the browser opens another.
    with suppress(Unavailable):
        async for event in run.events():
            if isinstance(event, ProgressEvent):
                if event.agent == "desk" and event.chunk:
                    yield ServerSentEvent(event="text", data=event.chunk)
            elif isinstance(event, ResetEvent):
                if event.agent == "desk":
                    yield ServerSentEvent(event="reset", data={})
            elif (latest := as_turn(await run.report())) != shown:
                shown = latest
                yield ServerSentEvent(event="turn", data=latest)


def as_turn(report: Report) -> dict[str, Any]:
    """What the customer sees of a run. The rest of the report is for the staff."""
    lines = [("customer", report.input)] if report.target == "desk" else []
    for step in report.steps:
        if step.question:
            lines.append(("desk", step.question))
            lines += [("customer", each.output) for each in report.results if each.step == step.id and each.output]
    if report.output:
        lines.append(("desk", report.output))
    questions = [{"id": w.id, "choices": w.schema.get("enum")} for w in report.waiting if w.kind == "question"]
    return {
        "id": report.run_id,
        "lines": lines,
        "question": questions[-1] if questions else None,
        "note": "" if questions else note(report),
        "waiting": bool(report.waiting),
        "done": report.has_ended,
    }


def note(report: Report) -> str:
    if report.status == "failed":
        return f"Sorry, the desk could not answer. For the cause, run: muster runs show {report.run_id}"
    if report.waiting:
        return "Waiting for a member of our staff…"
    notes = {"pending": "Waiting for its turn…", "running": "Working on it…", "cancelled": "Cancelled."}
    return notes.get(report.status, "")


@app.exception_handler(ClientError)
@app.exception_handler(RequestValidationError)
async def explain(_: Request, error: Exception) -> JSONResponse:
    logging.warning("%.300r", error)
    if isinstance(error, RequestValidationError | InvalidRequest | Conflict):
        return JSONResponse({"detail": "That was not accepted."}, 400)
    return JSONResponse({"detail": NO_MUSTER}, 503)


app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
