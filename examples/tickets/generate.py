"""Prints synthetic tickets as JSON Lines, the same ones every time. Usage: generate.py [COUNT [SEED]]"""

import json
import random
import sys

PROBLEMS = [
    "I was charged twice and would like a refund.",
    "The invoice has the wrong tax number.",
    "My password is refused and the account is locked.",
    "The login code never arrives.",
    "The app shows an error, then a crash report.",
    "Export is broken since the update.",
    "The parcel has had no tracking for a week.",
    "I get an error when I open the invoice.",
    "Do you have an office that I can visit?",
]
CLOSINGS = ["", "", "Thanks.", "Any news?", "This is urgent."]


def main(count: int = 5000, seed: int = 1) -> None:
    dice = random.Random(seed)
    for number in range(1, count + 1):
        body = f"{dice.choice(PROBLEMS)} {dice.choice(CLOSINGS)}".strip()
        if number % 1000 == 17:
            body = "???"  # holds to the contract, and no attempt can classify it
        plan = dice.choice(["free", "free", "team", "enterprise"])
        print(json.dumps({"id": f"T-{number}", "plan": plan, "body": body}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
