"""The desk's Python agents. Muster starts each as `python3 tools.py NAME`.

A task runs again if its process dies before the result is stored, so each of these is safe to repeat. None keeps a
change when `muster replay` gives it a recorded input.
"""

import sys
from dataclasses import dataclass
from typing import Any

from shop import transaction

import muster


@dataclass
class Request:
    order: str
    amount: int
    reason: str


@dataclass
class Refund:
    id: str
    customer: str
    order: str
    item: str
    amount: int
    reason: str


@dataclass
class Undo:
    output: Refund


def customer_of(task: muster.Task[Any]) -> str:
    """The customer is the run's session, which app.py sets. The model has no say in it."""
    if task.session_id is None:
        raise muster.Permanent("this run has no customer; name one, as in `--session ada`")
    return task.session_id


@muster.agent
def orders(task: muster.Task[Any]) -> list[dict[str, Any]]:
    with transaction() as db:
        rows = db.execute(
            """SELECT orders.id, item, price, coalesce(payments.amount, 0) AS refunded FROM orders
            LEFT JOIN refunds ON order_id = orders.id LEFT JOIN payments ON refund_id = refunds.id
            WHERE customer = ? ORDER BY orders.id""",
            [customer_of(task)],
        )
        return [dict(row) for row in rows]


@muster.agent
def reserve(task: muster.Task[Request]) -> Refund:
    """Checks a request, and keeps any other refund off its order."""
    request, customer = task.input, customer_of(task)
    with transaction(keep=not task.is_replay) as db:
        order = db.execute("SELECT * FROM orders WHERE id = ? AND customer = ?", [request.order, customer]).fetchone()
        if order is None:
            raise muster.Permanent(f"this customer has no order {request.order}")
        if request.amount > order["price"]:
            raise muster.Permanent(f"order {request.order} cost only ${order['price']}")
        # A repeat of this task has the same id, so it finds its own row and goes on.
        db.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", [task.id, request.order, request.amount])
        if db.execute("SELECT 1 FROM refunds WHERE id = ?", [task.id]).fetchone() is None:
            raise muster.Permanent(f"order {request.order} has a refund already")
    return Refund(task.id, customer, request.order, order["item"], request.amount, request.reason)


@muster.agent
def release(task: muster.Task[Undo]) -> None:
    """Undoes `reserve`. A run can also fail after its payment, and that refund stands."""
    refund = task.input.output
    with transaction(keep=not task.is_replay) as db:
        db.execute("DELETE FROM refunds WHERE id = ? AND id NOT IN (SELECT refund_id FROM payments)", [refund.id])


@muster.agent
def pay(task: muster.Task[Refund]) -> str:
    """Pays a refund that is reserved."""
    refund = task.input
    with transaction(keep=not task.is_replay) as db:
        if db.execute("SELECT 1 FROM refunds WHERE id = ?", [refund.id]).fetchone() is None:
            raise muster.Permanent("this refund is not reserved")
        db.execute("INSERT OR IGNORE INTO payments VALUES (?, ?)", [refund.id, refund.amount])
    return f"Paid back ${refund.amount} for order {refund.order}."


@muster.agent
def follow_up(task: muster.Task[Any]) -> str:
    name = customer_of(task).title()
    task.sleep("two-days", "48h")
    return f"Hello {name}, you wrote to us two days ago. Is everything all right now?"


if __name__ == "__main__":
    agents = {"orders": orders, "reserve": reserve, "release": release, "pay": pay, "follow_up": follow_up}
    agents[sys.argv[1]].serve()
