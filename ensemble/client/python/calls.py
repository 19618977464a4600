"""Packs what is sent with a function task, and unpacks what comes back."""

import json
import os
import shlex
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace

from ensemble import paths
from ensemble.client.python import generators, runner, sendable
from ensemble.client.python.digests import Digests
from ensemble.client.python.environments import OWN_VERSION, Environments
from ensemble.exceptions import CallFailed, EnTKTypeError
from ensemble.functions import log_settings, packing
from ensemble.functions.calling import RAISED
from ensemble.functions.results import Finished, read_result_file
from ensemble.functions.store import Store
from ensemble.journal.task_state import TaskState
from ensemble.model.cause import Cause
from ensemble.model.task import PythonCall, TaskSpec
from ensemble.session.directory import Session
from ensemble.session.finished import finished
from ensemble.views import phrases
from ensemble.workflow.compile import TaskProblem
from ensemble.workflow.task import Task

_RUNNER = "$RP_SESSION_SANDBOX/functions/runner"


class RemoteTraceback(Exception):
    """Serves as the `__cause__` of an exception that a function has raised, and holds its traceback."""


class _Unwritten(Store):
    """Reads from a session's store, and keeps in memory what that lacks."""

    def __init__(self, directory: str) -> None:
        super().__init__(directory)
        self.held: dict[str, bytes] = {}

    def _write(self, name: str, data: memoryview) -> None:
        if name not in self.held and not os.path.exists(f"{self.directory}/{name}"):
            self.held[name] = bytes(data)  # A callback may change an array in place.


class Calls:
    """Packs the functions and arguments of one session's calls into its store, and loads their results and errors."""

    def __init__(self, environments: Environments) -> None:
        self.environments = environments
        self.store = Store()
        self.generators = generators.Generators()
        self.uid_words: dict[str, frozenset[str]] = {}
        """By a task's uid, the words with uids that its call held when it was last packed."""
        self._digests = Digests()
        self._session: Session | None = None
        self._is_used = False
        self._contexts: dict[tuple[object, ...], str] = {}

    def open(self, session: Session) -> None:
        """Binds the calls to a session. Call it before the session's pilot can start."""
        self._session, before = session, self.store
        if isinstance(before, _Unwritten):
            self.store = Store()
        if self._is_used:
            self.use()
        for data in before.held.values() if isinstance(before, _Unwritten) else ():
            self.store.put(memoryview(data))

    def read_from(self, session: Session) -> None:
        """Has results loaded from a session, to which nothing is written until `open`."""
        self._session, self.store = session, _Unwritten(str(session.functions / "objects"))

    def forget_session(self) -> None:
        """Drops a session whose job was refused: it is gone, with all that was stored."""
        self.store = Store()
        self._session = None
        self._contexts = {}

    def use(self) -> None:
        """Notes that there are calls, and writes the session's files for them. Other sessions get none."""
        self._is_used = True
        if self._session and self.store.directory is None:
            runner.provide(self._session)
            objects = self._session.functions / "objects"
            objects.mkdir(exist_ok=True)
            self.store.open(str(objects))

    def complete(self, spec: TaskSpec, task: Task) -> TaskSpec:
        """Returns the task inside its Python environment, and with its call packed if it has a function."""
        if task.function is None:
            return self.environments.enter(spec)
        in_sandbox = not spec.logged
        spec = self.template(spec)
        try:
            sent = (
                self.function(task.function, task),
                self.arguments(tuple(task.args), task.kwargs, sender=task),
            )
        except EnTKTypeError as error:
            raise TaskProblem("function", str(error), EnTKTypeError) from None
        code = self._digests.of(task.function, sent[0], task)
        given = self._digests.of_arguments(sent[1], task)
        call = PythonCall(
            self.context(spec.python_env, ""), *sent, in_sandbox, code=code.text, given=given.text
        )
        if (words := code.uid_words | given.uid_words) or spec.uid in self.uid_words:
            self.uid_words[spec.uid] = words
        self.generators.sent(call, spec.uid, name_of(task.function), spec.shape.ranks)
        return replace(spec, call=call)

    def template(self, spec: TaskSpec) -> TaskSpec:
        """Returns the task with the command that runs a call, but without the call itself."""
        python = shlex.quote(self.environments.interpreter(spec.python_env))
        programs = tuple(
            replace(p, executable=python, arguments=("-u", _RUNNER)) for p in spec.recipe.programs
        )
        # `sandbox: false` only says where it runs: a call has no files anyway, unless it prints.
        spec = replace(spec, recipe=replace(spec.recipe, programs=programs), logged=False)
        return self.environments.enter(spec)

    def context(self, python_env: str, directory: str) -> str:
        """Stores a call's Python version, search path, directory and log settings, and returns their name."""
        logging = log_settings.of_this_process()
        key = (bool(python_env), directory, logging, *sys.path)
        if (name := self._contexts.get(key)) is None:
            self.use()
            # Another environment has its own packages, and gets only the modules beside the script.
            path = [str(paths.as_typed(entry)) for entry in (sys.path[:1] if python_env else sys.path)]
            settings = {"version": OWN_VERSION, "path": path, "directory": directory, "logging": logging}
            name = self._contexts[key] = self.store.put(memoryview(json.dumps(settings).encode()))
        return name

    def function(self, function: Callable[..., object], sender: Task | None = None) -> str:
        return self.pack(function, f"{name_of(function)}, or something that it refers to,", sender, inline=0)

    def arguments(
        self,
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
        unchanged: packing.Unchanged | None = None,
        sender: Task | None = None,
        of_a_future: Callable[[Future[Any]], Any] | None = None,
    ) -> str:
        if parts := [each for each in (*args, *kwargs.values()) if not packing.is_small(each)]:
            return self.pack(
                (args, dict(kwargs)), "an argument", sender, of_a_future, parts=parts, unchanged=unchanged
            )
        return packing.pack_small((args, kwargs), self.store)

    def pack(
        self,
        value: object,
        what: str,
        sender: Task | None = None,
        of_a_future: Callable[[Future[Any]], Any] | None = None,
        **how: Any,
    ) -> str:
        """Pickles a value for another process. `what` names it in the error if it cannot be sent.

        `of_a_future` reduces each future in it. Without that, futures are refused.
        """
        self.use()
        copies: list[object] = []

        def reduce(part: object) -> Any:
            if of_a_future and isinstance(part, Future):
                return of_a_future(part)
            reduced = sendable.reduce(part, sender)
            return generators.reduce(part, copies) if reduced is NotImplemented else reduced

        try:
            packed = packing.pack(value, self.store, reduce=reduce, **how)
        except (OSError, CallFailed):
            raise
        except sendable.Unsendable as error:
            raise EnTKTypeError(f"{what} cannot be sent to another process: {error}") from None
        except Exception as error:
            raise EnTKTypeError(
                f"{what} cannot be sent to another process: {error}. Make locks, open files and connections "
                "inside the function."
            ) from None
        if copies:
            self.generators.packed(packed, copies)
        return packed

    def result(self, task: TaskState) -> Any:
        """Returns the result of a task that is done. Unless the journal has it, each rank has left a file."""
        if (packed := task.end.outcome) and not (task.spec.call and task.spec.call.as_ranks):
            return self._value(task, packed, 0)
        found = self._finished(task)
        outcomes = (read_result_file(path, wait=True) for path in found.files) if found.files else [packed]
        values = [self._value(task, outcome, rank) for rank, outcome in enumerate(outcomes)]
        return values if found.is_list else values[0]

    def _value(self, task: TaskState, outcome: str, rank: int) -> Any:
        if not outcome:
            message = "its process exited before the function had returned"
            if task.spec.recipe.pre_exec or task.spec.recipe.pre_launch:
                message += ", or a step before it said `exit 0`"
            raise self.summary(
                task, Cause("exit", message, rank, task.layout.node_of(rank) if task.layout else None)
            )
        try:
            return packing.unpack(outcome[1:], self.store, mapped=False)
        except (Exception, SystemExit) as error:  # Loading may import a module, and so run any code.
            raise CallFailed(f"{task.path}: the call succeeded, but {_unreadable(error)}") from error

    def summary(self, task: TaskState, cause: Cause | None = None) -> CallFailed:
        """Returns an exception that gives the cause of a task's failure, and where to learn more."""
        assert self._session is not None, "a task has ended"
        cause = cause or task.cause or Cause("canceled", "the run ended")
        hint = f"ensemble inspect {phrases.handle(self._session)} {shlex.quote(task.spec.uid)}"
        return CallFailed(
            f"{task.path}: {phrases.cause(cause).rstrip('.')}. See `{hint}`.",
            cause.kind,
            cause.rank,
            cause.node,
        )

    def failure(self, task: TaskState) -> BaseException:
        """Returns the function's own exception if it raised one, and otherwise the `summary`."""
        summary, outcome = self.summary(task), task.end.outcome
        if summary.kind == "exit" and summary.rank is not None and (files := self._finished(task).files):
            outcome = read_result_file(files[summary.rank], wait=False)
        error: BaseException = summary
        if not outcome.startswith(RAISED):
            return error
        trace, _, exception = outcome[1:].partition(" ")
        try:
            raised = packing.unpack(exception, self.store, mapped=False) if exception else None
        except (Exception, SystemExit) as problem:
            # Its class may be of a package that only the function's environment has.
            error.__context__ = problem
        else:
            # A SystemExit or KeyboardInterrupt would end the script as if it were its own, even with status 0.
            error = raised if isinstance(raised, Exception) else error
        rank = f", rank {summary.rank}" if task.spec.shape.ranks > 1 else ""
        text = packing.unpack(trace, self.store, mapped=False).rstrip()
        error.__cause__ = RemoteTraceback(f"{task.path}{rank} on {summary.node}\n{text}")
        return error

    def _finished(self, task: TaskState) -> Finished:
        assert self._session is not None, "a task has ended"
        return finished(self._session, task)


def name_of(function: object) -> str:
    named = getattr(function, "func", function)
    return str(getattr(named, "__name__", type(named).__name__)).strip("<>").replace("/", "-")


def _unreadable(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        return (
            f"this script lacks the module '{error.name}', which its result needs. Install that where the "
            "script runs, or return plain values."
        )
    return f"this script cannot load its result: {type(error).__name__}: {error}"
