"""The shop's database, which starts with a few orders. `python3 shop.py` prints its refunds."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

DATABASE = Path(__file__).with_name("shop.db")
SETUP = """
CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, customer TEXT, item TEXT, price INTEGER);
-- An order has at most one refund, so nobody gets round the approval by asking for it in parts.
CREATE TABLE IF NOT EXISTS refunds (id TEXT PRIMARY KEY, order_id TEXT UNIQUE, amount INTEGER);
-- This table stands in for a payment provider, and `refund_id` for the idempotency key that you would send it.
CREATE TABLE IF NOT EXISTS payments (refund_id TEXT PRIMARY KEY, amount INTEGER);

INSERT OR IGNORE INTO orders VALUES
    ('A-1', 'ada', 'Kettle', 40),
    ('A-2', 'ada', 'Espresso machine', 480),
    ('A-3', 'ada', 'Grinder', 90),
    ('G-1', 'grace', 'Milk jug', 25),
    ('G-2', 'grace', 'Roaster', 320);
"""


@contextmanager
def transaction(keep: bool = True) -> Iterator[sqlite3.Connection]:
    """Commits at the end of the block, unless it raises or `keep` is false. Transactions take turns."""
    with closing(sqlite3.connect(DATABASE, timeout=30)) as db, db:
        db.row_factory = sqlite3.Row
        db.executescript("BEGIN IMMEDIATE;" + SETUP)
        yield db
        if not keep:
            db.rollback()


def refunds() -> list[str]:
    with transaction() as db:
        rows = db.execute(
            """SELECT order_id, refunds.amount, total(payments.amount) FROM refunds
            LEFT JOIN payments ON refund_id = id GROUP BY id ORDER BY order_id"""
        )
        return [f"{order}: {reserved} reserved, {paid:.0f} paid" for order, reserved, paid in rows]


if __name__ == "__main__":
    print("\n".join(refunds()) or "no refunds")
