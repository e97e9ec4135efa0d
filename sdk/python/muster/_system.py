"""`muster.testing.system`, which runs a whole project for a test."""

# How the files fit together:
#
#   _system_folder, _system_manifest   the temporary copy of the project, and its manifest with the stubs in it
#   _system_process, _system_runs      `muster serve` on that copy, and what is done with its runs
#   _stub_agent                        a worker in the test's process
#   _stub_model, _stub_chat            a model server in the test's process, and the API that it speaks

import contextlib
import enum
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, TypeVar

from . import _system_manifest as manifests
from ._stub_agent import AgentStub
from ._stub_model import ModelStub, Script, raise_first
from ._system_folder import copy_project
from ._system_process import Server, environment, find_program
from ._system_runs import POLL_SECONDS, Sleep, cancel_runs, describe, first_sleep, measure, needs_a_person, waking
from ._values import Json
from .client import Client, ClientError, Report, Run, Wait

T = TypeVar("T")
START_SECONDS = 120
MAX_SHOWN_LINES = 300


class Real(enum.Enum):
    REAL = enum.auto()


REAL = Real.REAL
"""In `models`, this leaves a model as the manifest has it."""


class Stubs(dict[str, T]):
    def __init__(self, argument: str) -> None:
        self.argument = argument

    def __missing__(self, name: str) -> T:
        known = ", ".join(self) or "none"
        raise KeyError(f"`{name}` is not among the stubs ({known}); name it in `system(..., {self.argument}={{...}})`")

    def __setitem__(self, name: str, value: T) -> None:
        raise TypeError(f"to change a stub, write `{self.argument}[{name!r}].set(...)`")


class System:
    """A project on a broker of its own. `muster.testing.system` makes one.

    It runs inside a `with` block, or for the tests that use its `fixture`. Each start makes a new copy of the project,
    and the end removes it. An exception in a stub is raised by the next method that waits, or else at the end.
    """

    def __init__(
        self,
        path: Path,
        stubs: Mapping[str, object],
        models: Mapping[str, Script | Real],
        env: Mapping[str, str | os.PathLike[str] | ModelStub],
        skip_sleeps: bool,
        timeout: float,
    ) -> None:
        agent_stubs, model_stubs = Stubs[AgentStub]("stubs"), Stubs[ModelStub]("models")
        agent_stubs.update({name: AgentStub(name, behaviour) for name, behaviour in stubs.items()})
        model_stubs.update({name: ModelStub(script) for name, script in models.items() if script is not REAL})
        for name, stub in model_stubs.items():
            stub._label = f"the stub for the model `{name}`"
        for name, value in env.items():
            if not isinstance(value, str | os.PathLike | ModelStub):
                raise TypeError(f"`env[{name!r}]` must be a string, a path or a `ModelStub`, and not {value!r}")
            if name in ("NATS_URL", "MUSTER_MANIFEST", "MUSTER_KEY_FILE", "MUSTER_TOKEN"):
                raise ValueError(f"a test's system has its own broker, keys and server, so remove {name} from `env`")
        self.stubs: Mapping[str, AgentStub] = agent_stubs
        self.models: Mapping[str, ModelStub] = model_stubs
        self.timeout = timeout
        """How many seconds `run` and the `until_` methods wait."""
        self._path, self._env, self._defaults = path, dict(env), (skip_sleeps, timeout)
        self._real_models = {name for name, script in models.items() if script is REAL}
        self._model_stubs: list[ModelStub] = []
        self._is_skipping = threading.Event()
        self.skip_sleeps = skip_sleeps
        self._has_run = False
        self._stack: contextlib.ExitStack | None = None

    def __enter__(self) -> "System":
        __tracebackhide__ = True
        if self._stack is not None:
            raise RuntimeError("this system is running already; call `muster.testing.system` for another")
        if self._has_run:
            self._reset()
        self._has_run = True
        with contextlib.ExitStack() as stack:
            self._start(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        if error is not None or any(self._mistakes()):
            print(self._shown_log(), file=sys.stderr)
        self._stop()
        raise_first(self._mistakes(), error)

    def fixture(self, scope: Literal["function", "module", "session"] = "function") -> Any:
        """A pytest fixture, which has the name of the variable that it is assigned to.

        With a wider scope than "function", the tests share one running system. After each of them, its unfinished runs
        are cancelled, and the stubs are as they were at first.
        """
        import pytest

        owners = {"function": pytest.Item, "module": pytest.Module, "session": pytest.Session}
        if scope not in owners:
            raise ValueError(f"`scope` must be one of {', '.join(owners)}, and not {scope!r}")

        def muster_system(request: Any) -> Iterator[System]:
            """A Muster project, on a broker of its own."""
            __tracebackhide__ = True
            if self._stack is None:
                self.__enter__()
                request.node.getparent(owners[scope]).addfinalizer(self._stop)
            yield self
            request.node.add_report_section("teardown", "muster log", self._shown_log())
            # What goes wrong in a run only because it is cancelled now is not the test's fault.
            mistakes = [list(each) for each in self._mistakes()]
            if scope == "function" or not self._prepare_for_next_test():
                self._stop()
            raise_first(mistakes)

        return pytest.fixture(muster_system)

    @property
    def url(self) -> str:
        """The address of the HTTP API and the web page."""
        self._require_running()
        return self._url

    @property
    def client(self) -> Client:
        """A client of this system, which is closed with it."""
        self._require_running()
        return self._client

    @property
    def folder(self) -> Path:
        """The copy of the project, in which the agents run."""
        self._require_running()
        return self._copy

    @property
    def skip_sleeps(self) -> bool:
        """Whether each sleep ends at once. A test may change this."""
        return self._is_skipping.is_set()

    @skip_sleeps.setter
    def skip_sleeps(self, is_on: bool) -> None:
        if is_on:
            self._is_skipping.set()
        else:
            self._is_skipping.clear()

    def log(self) -> str:
        """What the broker, the leader and the agents have printed."""
        self._require_running()
        return self._server.log()

    def run(self, target: str, input: object, *, of: Any = Any, **options: Any) -> Any:
        """Starts a run with the options of `Client.start`, and returns what `until_done` does."""
        __tracebackhide__ = True
        return self.until_done(self.client.start(target, input, **options), of=of)

    def until_done(self, run: Run, *, of: Any = Any) -> Any:
        """Returns or raises what `run.result` does. It fails at once if only a person could make the run go on."""
        __tracebackhide__ = True
        self._until(run, "end", lambda report: report.has_ended or None, fails_on_a_wait=True)
        return run.result(of=of)

    def until_waiting(self, run: Run) -> Wait:
        """Returns the run's first open approval, question or escalation, once it has one."""
        __tracebackhide__ = True
        return self._until(run, "wait for a person", lambda report: next(iter(report.waiting), None))

    def until_sleeping(self, run: Run) -> Sleep:
        """Returns the first sleep that the run or a nested run is in, once there is one."""
        __tracebackhide__ = True
        if self.skip_sleeps:
            raise RuntimeError("sleeps are being skipped; set `skip_sleeps = False` before the run starts")
        return measure(self.client, self._until(run, "sleep", first_sleep, fails_on_a_wait=True))

    def _until(self, run: Run, goal: str, find: Callable[[Report], T | None], *, fails_on_a_wait: bool = False) -> T:
        __tracebackhide__ = True
        self._require_running()
        start = time.monotonic()
        while True:
            report = run.report()
            raise_first(self._mistakes())
            if (found := find(report)) is not None:
                return found
            left = start + self.timeout - time.monotonic()
            if report.has_ended:
                raise AssertionError(f"the run {run.id} has ended, and did not {goal}\n{describe(report)}")
            if fails_on_a_wait and needs_a_person(report, left):
                raise AssertionError(
                    f"the run {run.id} waits for a person, so it cannot {goal}; if that is meant, use `until_waiting`\n"
                    + describe(report)
                )
            if left < 0:
                raise TimeoutError(f"the run {run.id} did not {goal} within {self.timeout} s\n{describe(report)}")
            time.sleep(min(POLL_SECONDS + (time.monotonic() - start) / 20, 0.25))

    def _start(self, stack: contextlib.ExitStack) -> None:
        __tracebackhide__ = True
        program, original = find_program(), manifests.find_manifest(self._path)
        temporary = Path(tempfile.mkdtemp(prefix="muster-test-")).resolve()
        stack.callback(shutil.rmtree, temporary, ignore_errors=True)
        self._original, self._copy = original.parent, copy_project(original.parent, temporary)
        file = self._copy / original.name
        file.unlink(missing_ok=True)
        shutil.copyfile(original, file)

        self._model_stubs = list(self.models.values())
        self._model_stubs += [value for value in self._env.values() if isinstance(value, ModelStub)]
        for stub in self._model_stubs:
            serve(stub, stack)
        own = {name: each.url if isinstance(each, ModelStub) else os.fspath(each) for name, each in self._env.items()}

        # This makes the keys, and checks the manifest while its lines are still the user's.
        command = [str(program), "--manifest", str(file), "keys", "init"]
        checked = subprocess.run(command, env=environment() | own, cwd=self._copy, capture_output=True)
        if checked.returncode != 0:
            raise RuntimeError(f"{original} cannot be loaded\n{checked.stderr.decode(errors='replace')}")
        manifest = manifests.read_manifest(original)
        self._check_names(manifest)
        hidden = manifests.secret_variables(manifest, self._real_models)
        variables = environment(hidden=hidden, kept=manifests.model_keys(manifest, self._real_models)) | own
        self._put_in_stubs(manifest, stack)
        file.write_text(manifests.as_toml(manifest), encoding="utf-8")

        self._log_before = ""
        self._server = Server(program, file, variables, temporary)
        stack.callback(self._server.stop)
        started = {name for name, table in manifest.get("agents", {}).items() if table.get("replicas") != 0}
        self._url = self._wait_for_start(lambda: self._server.url, {"the server"})
        self._client = stack.enter_context(Client(self._url, token=""))
        # This one gives up soon, so that a system that has died does not hold the test up.
        hasty = stack.enter_context(Client(self._url, token="", timeout=5))
        self._wait_for_replicas(hasty, started | {"leader"})
        stack.enter_context(waking(hasty, self._is_skipping))

    def _check_names(self, manifest: Json) -> None:
        __tracebackhide__ = True
        agents, models = list(manifest.get("agents", ())), list(manifest.get("models", ()))
        for name in self.stubs:
            if name not in agents:
                hint = f". To stub the model `{name}`, use `models=`" if name in models else ""
                raise ValueError(f"the manifest has no agent `{name}`; its agents: {', '.join(agents) or 'none'}{hint}")
        for name in [*self.models, *self._real_models]:
            if name not in models:
                raise ValueError(f"the manifest has no model `{name}`; its models: {', '.join(models) or 'none'}")

    def _put_in_stubs(self, manifest: Json, stack: contextlib.ExitStack) -> None:
        manifest.pop("notify", None)
        for name, agent in self.stubs.items():
            manifests.stub_agent(manifest, name, stack.enter_context(agent._serving()))
        for name in manifest.get("models", {}).keys() - self._real_models:
            model = self.models.get(name)
            if model is None:
                model = ModelStub()
                model._label = f"the model `{name}`, which has no stub"
                model._remedy = f"give `models={{{name!r}: [...]}}`, or `muster.testing.REAL` to call the real one"
                self._model_stubs.append(model)
                serve(model, stack)
            manifests.stub_model(manifest, name, model.url, is_scripted=name in self.models)

    def _wait_for_replicas(self, client: Client, missing: set[str]) -> None:
        __tracebackhide__ = True

        def are_serving() -> bool:
            with contextlib.suppress(ClientError):
                for agent in client.agents():
                    if any(replica["state"] == "serving" for replica in agent.replicas):
                        missing.discard(agent.name)
            return not missing

        self._wait_for_start(are_serving, missing)

    def _wait_for_start(self, find: Callable[[], T | None], missing: set[str]) -> T:
        __tracebackhide__ = True
        deadline = time.monotonic() + START_SECONDS
        while not (found := find()):
            if failed := [name for name in self._server.exits() if name in missing]:
                reason = f"`{failed[0]}` cannot start"
            elif self._server.has_exited():
                reason = "`muster serve` has exited"
            elif time.monotonic() > deadline:
                reason = f"after {START_SECONDS} s, it still waits for {', '.join(sorted(missing))}"
            else:
                time.sleep(POLL_SECONDS)
                continue
            raise RuntimeError(
                f"the project in {self._original} did not start: {reason}\n{self._shown_log()}\n"
                "A test's system gets no secrets and does not read .env. If one is missing, give it in `env=`."
            )
        return found

    def _prepare_for_next_test(self) -> bool:
        """Returns False if the next test needs a new system."""
        self.skip_sleeps = False
        if self._server.has_exited() or not cancel_runs(self._client):
            return False
        self._log_before = self.log()
        self._reset()
        return True

    def _reset(self) -> None:
        self.skip_sleeps, self.timeout = self._defaults
        for stub in self._all_stubs():
            stub._reset()

    def _stop(self) -> None:
        stack, self._stack = self._stack, None
        if stack is not None:
            stack.close()

    def _all_stubs(self) -> list[AgentStub | ModelStub]:
        return [*self.stubs.values(), *self._model_stubs]

    def _mistakes(self) -> list[list[BaseException]]:
        return [stub._mistakes for stub in self._all_stubs()]

    def _require_running(self) -> None:
        if self._stack is None:
            raise RuntimeError("the system is not running; use it in a `with` block, or through its `fixture()`")

    def _shown_log(self) -> str:
        """The end of the current test's part of the log, with the paths of the user's own files."""
        log = self._server.log()
        log = log[len(os.path.commonprefix([log, self._log_before])) :]
        lines = log.replace(str(self._copy), str(self._original)).splitlines()
        if len(lines) > MAX_SHOWN_LINES:
            lines[:-MAX_SHOWN_LINES] = [f"({len(lines) - MAX_SHOWN_LINES} earlier lines are only in `log()`)"]
        return "\n".join(lines)


def serve(stub: ModelStub, stack: contextlib.ExitStack) -> None:
    """Runs the stub for as long as the system, unless it runs already."""
    if stub._server is None:
        stub.__enter__()
        stack.callback(stub._stop)


def system(
    path: str | os.PathLike[str] = ".",
    stubs: Mapping[str, object] | None = None,
    *,
    models: Mapping[str, Script | Real] | None = None,
    env: Mapping[str, str | os.PathLike[str] | ModelStub] | None = None,
    skip_sleeps: bool = False,
    timeout: float = 60,
) -> System:
    """The project at `path` as a system for tests. Use it in a `with` block, or assign its `fixture()` to a name.

    `stubs` replaces agents, each with an output, a `Failure`, a function of the input, or a `muster.Agent`. `models`
    has a script for each model, as `ModelStub` takes it. `env` sets variables, where a `ModelStub` stands for its URL.
    """
    return System(Path(path).absolute(), stubs or {}, models or {}, env or {}, skip_sleeps, timeout)
