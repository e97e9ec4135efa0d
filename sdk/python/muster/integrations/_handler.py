"""Makes a `muster.Agent` of a function that runs a framework's agent for one turn of a conversation."""

import contextlib
import inspect
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Union

from .._agent import Agent
from .._arguments import by_annotations
from .._failure import leaves
from .._file import File, fields_of, outlined
from .._job import sending
from .._json import to_json
from .._task import AsyncTask
from .._values import Failure, Json, Permanent
from ._current import serving
from ._journal import Journal, Scope, read, record

FromTask = Callable[[AsyncTask[Any]], Any]
Parts = list[str | File]
# A session's history holds 4 MiB, so larger files would push the conversation out of it.
MAX_REMEMBERED_FILE_BYTES = 512 * 1024
RETRYABLE_STATUSES = (408, 409, 425, 429)


@dataclass(frozen=True)
class Framework:
    name: str
    """It marks the turns that this framework can read."""
    packages: tuple[str, ...]
    failure_of: Callable[[BaseException, Journal], Failure | None]
    """The failure for one of the framework's own errors. Any other error is retryable."""


@dataclass(frozen=True)
class Turn:
    """One task, as a framework's run needs it."""

    framework: Framework
    journal: Journal
    prompt: Parts
    context: Any

    async def earlier(self) -> list[Any]:
        """What the session's earlier turns gave to `remember`, oldest first."""
        turns = await self.journal.task.history()
        return [read(each) for each in turns if isinstance(each, dict) and each.get("framework") == self.framework.name]

    def remember(self, value: Any) -> None:
        self.journal.task.add_turn(record(value, framework=self.framework.name))

    def remembered_prompt(self) -> Parts:
        if sum(part.size for part in self.prompt if isinstance(part, File)) <= MAX_REMEMBERED_FILE_BYTES:
            return self.prompt
        return [
            f"[The file {part.name!r} was here, and is no longer attached.]" if isinstance(part, File) else part
            for part in self.prompt
        ]


@contextlib.asynccontextmanager
async def journaled(task: AsyncTask[Any], framework: Framework, *, streams: bool) -> AsyncIterator[Journal]:
    """Every run of the framework inside this is checkpointed."""
    journal = Journal(task, streams=streams)
    task._branches.frameworks = framework.packages
    with serving(task), Scope(journal).entered():
        async with journal.resources:
            yield journal


def make_agent(
    framework: Framework,
    run: Callable[[Turn], Awaitable[object]],
    *,
    description: str | None,
    input: Any,
    outputs: Sequence[Any],
    prompt: FromTask | None,
    context: FromTask | None,
    stream: bool,
    version: str | None,
) -> Agent:
    async def handler(task: AsyncTask[Any]) -> object:
        async with journaled(task, framework, streams=stream) as journal:
            asked = task._job.start["input"] if prompt is None else await made_by(prompt, task)
            made = None if context is None else await made_by(context, task)
            journal.trails.changes.watch("context", made)
            with classified(framework, journal):
                return await run(Turn(framework, journal, parts_of(asked), made))

    output = Any if Any in outputs or not outputs else Union[tuple(outputs)]  # noqa: UP007
    handler.__annotations__ = {"task": AsyncTask[input], "return": output}
    handler.__doc__ = description
    return Agent(handler, version=version)


def check_arguments(options: Json, allowed: Collection[str], **functions: object) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"`{name}` must be a function of the task, as in `{name}=lambda task: …`")
    if unknown := sorted(options.keys() - allowed):
        raise TypeError(f"`agent` has no option `{unknown[0]}`; it passes on {', '.join(allowed)}")


async def made_by(function: FromTask, task: AsyncTask[Any]) -> Any:
    made = function(task)
    return await made if inspect.isawaitable(made) else made


def parts_of(value: object) -> Parts:
    """Text and files go to the model as they are. Any other value goes as JSON, followed by the files in it."""
    with sending("the prompt"):
        data = to_json(value, by_type=by_annotations)
    items = data if isinstance(data, list) and any(map(fields_of, data)) else [data]
    if all(isinstance(item, str) or fields_of(item) for item in items):
        return [item if isinstance(item, str) else File.from_json(item) for item in items]
    return [json.dumps(outlined(data), ensure_ascii=False), *files_in(data)]


def files_in(data: Any) -> Iterator[File]:
    if fields_of(data) is not None:
        yield File.from_json(data)
    elif isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from files_in(item)


def text_of(file: File) -> str | None:
    """A text file as text, since few models take one as a document."""
    kind = file.media_type.partition(";")[0].strip().lower()
    if kind.startswith("text/") or kind.endswith(("/json", "+json", "/xml", "/yaml", "/toml")):
        with contextlib.suppress(UnicodeDecodeError):
            return f"The file {file.name!r}:\n\n{file.content.decode()}"
    return None


@contextlib.contextmanager
def classified(framework: Framework, journal: Journal) -> Iterator[None]:
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        failures = [
            leaf if isinstance(leaf, Failure) else framework.failure_of(leaf, journal) for leaf in leaves(error)
        ]
        # A group may hold the errors of several models, of which one may recover.
        failure = min(failures, key=lambda each: isinstance(each, Permanent))
        if failure is None:
            raise
        raise failure from failure.__cause__ or error


def is_refusal(status: int) -> bool:
    """Whether a model's server would give this status to the same request again."""
    return 400 <= status < 500 and status not in RETRYABLE_STATUSES


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
