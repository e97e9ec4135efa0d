"""Write a Muster agent as a Python function.

If `muster init` put this folder into your project, it is a copy of the package `muster-agents`. To switch to pip,
delete the folder and run `pip install PATH/sdk/python`, where PATH is a checkout of Muster.
"""

from ._agent import Agent, agent
from ._task import AsyncTask, Task
from ._values import Failure, Memory, Message, Permanent, Reply, Retryable, Team

__all__ = [
    "Agent",
    "AsyncTask",
    "Failure",
    "Memory",
    "Message",
    "Permanent",
    "Reply",
    "Retryable",
    "Task",
    "Team",
    "agent",
]
