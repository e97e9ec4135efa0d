"""Follows docs/start/tutorial.md as a reader does: `python3 -m tests.tutorial WHEEL`.

It needs only bash and the standard library, so that it also runs in a container with nothing but Python.
"""
