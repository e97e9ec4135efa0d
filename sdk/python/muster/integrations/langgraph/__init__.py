"""Serves a LangGraph graph as an agent: `agent(graph).serve()`."""

# How the files fit together:
#
#   _agent, _run               the handler, and its loop of invoking the graph and asking its questions
#   _saver, _session           LangGraph's checkpoints: those of the task, and those that the session keeps
#   _journal, _values, _log    all that a task stores, the values in it, and the task's checkpoints that hold it
#   _models, _text, _tools     keep a node that starts again from repeating its finished calls, as does _operations
#   _questions, _breakpoints   turn interrupts into questions and approvals
#   _interrupts, _decisions    keep each answer with its question, and each decision with its tool call
#   _subgraphs                 corrects how LangGraph resumes a subgraph
#   _execution                 how the wrappers of the framework's methods find the task, and name each call

from .._versions import require

require("langgraph", extra="langgraph", oldest=(1, 3, 1), below=(1, 4))

from ._agent import agent  # noqa: E402

__all__ = ["agent"]
