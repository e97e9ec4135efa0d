"""Real processes under load and faults, and a checker that shares no code with Muster.

See docs/internals/testing.md.
"""
