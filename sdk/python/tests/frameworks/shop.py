"""The tools of the agent `desk`, which `desk_pydantic_ai.py` and `desk_openai_agents.py` each build."""

import asyncio
import datetime
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import openai
from pydantic import BaseModel

from muster.integrations import current_task

from .ledger import hold, note

STOCK_SERVER = [sys.executable, str(Path(__file__).with_name("stock_server.py"))]


class Order(BaseModel):
    number: int
    status: str


@dataclass
class Visit:
    customer: str
    basket: list[Order] = field(default_factory=list)
    connection: Any = field(default_factory=object)


def client(url: str, key: str = "test-key") -> openai.AsyncOpenAI:
    async def identify(request: Any) -> None:
        request.headers["X-Process"] = str(os.getpid())
        request.headers["X-Ledger"] = str(Path(current_task().run_id).resolve())
        if current_task().run_id == "test":
            # Each run of a `Trial` has an event loop of its own, so a connection cannot be used again.
            request.headers["Connection"] = "close"

    http = openai.DefaultAsyncHttpxClient(trust_env=False, event_hooks={"request": [identify]})
    return openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0, http_client=http)


def look_up(number: int) -> Order:
    """Finds an order."""
    note(f"look_up {number}")
    return Order(number=number, status="shipped")


async def slow(gate: str) -> str:
    """Takes a while."""
    note(f"slow {gate}")
    await hold(gate)
    return f"passed {gate}"


def blocking(gate: str) -> str:
    """Takes a while, on a thread."""
    return asyncio.run(slow(gate))


def refund(amount: int) -> str:
    """Pays money back."""
    note(f"refund {amount}")
    return f"refunded {amount}"


def is_refund_guarded() -> bool:
    """A test changes this for a deploy."""
    return not Path("unguarded").exists()


def catalogue(size: int) -> str:
    """Lists everything."""
    return size * "x"


def reorder(orders: list[Order], day: datetime.date | None = None) -> str:
    """Sends orders again."""
    return f"sent {[order.number for order in orders]} on {day}"


async def confirm(what: str) -> str:
    """Asks the customer, and then has the warehouse act."""
    task = current_task()
    await task.once(f"announce {what}", lambda: note(f"announce {what}"))
    task.record_usage(input_tokens=1, output_tokens=1)
    answer = await task.ask("confirm", "Is that right?", of=str)
    echoed = await task.call("act", "echo", answer)
    note(f"confirm {what}")
    return f"{what}: {echoed}"


def add_to_basket(visit: Visit, number: int) -> str:
    note(f"add {number}")
    visit.basket.append(Order(number=number, status="new"))
    current_task().session_state["last"] = number
    return "added"


def show_basket(visit: Visit) -> str:
    return (
        f"{visit.customer} has {[order.number for order in visit.basket]}, last {current_task().session_state['last']}"
    )
