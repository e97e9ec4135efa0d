"""Write a Muster agent as a Python function.

If `muster init` put this folder into your project, it is a copy of the package `muster-agents`. To switch to pip,
delete the folder and run `pip install PATH/sdk/python`, where PATH is a checkout of Muster.
"""

# How the files fit together:
#
#   _agent, _task, _values   the public API: the decorator, what a handler is given, and what it returns or raises
#   _file                    a file inside an input or an output
#   _operations, _arguments  calls, sleeps, signals and questions, and the conversion of their values
#   _branches                a job's threads and tasks; _thread_branches, _async_branches and _async_waits find out when
#                            all of them wait, so that the host may suspend the job
#   _host                    reads and writes the lines of the worker protocol, and makes a job of each task or message
#   _job                     one job's calls to the host, and its cancellation
#   _handler, _failure       run the user's function for a job, and make its `result` or `failure` line
#   _process                 keeps a fork or an exit in one handler from harming the others
#   _shapes                  converts between a Python type and JSON, with _plain or else with the _pydantic_* files
#   _json, _same             refuse a value that JSON, or a checkpoint, would change
#   client                   starts and follows runs over HTTP. It needs httpx, so it is imported only on use
#   testing                  stands in for the host in a user's tests, with _trial_operations
#   _system*, _stub*         run a whole project in a user's tests
#   integrations             serve the agents of other frameworks
#
# A new call to the host needs a method on both `Task` and `AsyncTask`, and a case in `Trial._perform`. A new file must
# be added to the list of files that `muster init` copies.

from typing import TYPE_CHECKING

from ._agent import Agent, agent
from ._file import File
from ._operations import First, Operation
from ._task import AsyncTask, Task
from ._values import CallFailed, Failure, Memory, Message, Permanent, Reply, Retryable, Team

__all__ = [
    "Agent",
    "AsyncTask",
    "CallFailed",
    "Failure",
    "File",
    "First",
    "Memory",
    "Message",
    "Operation",
    "Permanent",
    "Reply",
    "Retryable",
    "Task",
    "Team",
    "agent",
]

# The clients are not in `__all__`, so that `from muster import *` needs no httpx.
if TYPE_CHECKING:
    from .client import AsyncClient as AsyncClient
    from .client import Client as Client
else:

    def __getattr__(name: str) -> object:
        if name not in ("AsyncClient", "Client", "client"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        client = importlib.import_module(".client", __name__)
        return client if name == "client" else getattr(client, name)


def load_tests(_loader: object, tests: object, _pattern: object) -> object:
    """Keeps `python -m unittest` out of a project's copy of this package, parts of which need other packages."""
    return tests
