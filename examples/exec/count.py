"""Counts the words of a text."""

import json
import sys
from collections import Counter

text = json.load(sys.stdin)
if not isinstance(text, str):
    print("expected a text, as in: muster run words 'some words'", file=sys.stderr)
    sys.exit(65)  # fails for good; any other code is retried

print("counting", file=sys.stderr)  # lines on standard error are shown as progress
words = text.lower().split()
json.dump({"words": len(words), "commonest": [word for word, _ in Counter(words).most_common(3)]}, sys.stdout)
