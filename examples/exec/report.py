"""Puts counts into a sentence."""

import json
import sys

counts = json.load(sys.stdin)
print(f"{counts['words']} words; the commonest are {', '.join(counts['commonest']) or 'none'}.")
