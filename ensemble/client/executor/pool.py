"""Defines `Executor`, which runs Python functions and programs on a pilot through the standard library's interface."""

import atexit
import concurrent.futures
import copy
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar, cast

from msgspec import structs

from ensemble import paths, states, terminal
from ensemble.client import files, plan_hook, provenance
from ensemble.client.executor import awaiting
from ensemble.client.executor.batches import CallKind
from ensemble.client.executor.callmap import CallMap
from ensemble.client.executor.callrun import CallRun, cannot_store
from ensemble.client.executor.futures import CallFuture
from ensemble.client.executor.packed_functions import PackedFunctions
from ensemble.client.job import pitfalls, rehearse, target
from ensemble.client.job.request import RunRequest
from ensemble.client.python.calls import Calls, name_of
from ensemble.client.python.environments import Environments
from ensemble.exceptions import EnTKTypeError, EnTKValueError, UnknownField
from ensemble.functions.packing import Shared
from ensemble.model.task import PipelineSpec, PythonCall, StageSpec, TaskSpec
from ensemble.scheduler.idle_job import IdleJob
from ensemble.session.config import IDLE_TIMEOUT, NO_IDLE_TIMEOUT
from ensemble.workflow.compile import Workflow
from ensemble.workflow.description import TaskFields
from ensemble.workflow.fields import Seconds, validated
from ensemble.workflow.objects import Compiler
from ensemble.workflow.python_envs import PythonEnvs
from ensemble.workflow.references import Directory
from ensemble.workflow.resource import ResourceDescription
from ensemble.workflow.task import Task
from resource_configs.errors import suggest
from resource_configs.inputs import Field, Input
from resource_configs.validation import Count, Line

_T = TypeVar("_T")
_SUBMIT_TASK = "submit_task(Task(executable=...))"
_TASKS = "tasks"
"""The name of the stages in which submitted tasks show."""


class _Settings(Input):
    name: Line = ""
    python_envs: PythonEnvs = Field(default_factory=dict)
    idle_timeout: Seconds = IDLE_TIMEOUT
    max_allocations: Count | None = None


class Executor(concurrent.futures.Executor):
    """Runs calls and tasks in one allocation, which the first of them asks for, or in the jobs of its `pools`.

    The keywords are those of `resource_desc`, and `name`, `python_envs`, `idle_timeout` and `max_allocations`.
    """

    def __init__(self, resource: str = "local.localhost", **keywords: Any) -> None:
        known = [*_Settings.model_fields, *ResourceDescription.known_keys()]
        for key in keywords.keys() - known:
            if key in TaskFields.model_fields:
                hint = "It is a task's field; give it to options()."
            elif key == "max_workers":
                hint = "Use `cpus` or `nodes`."
            else:
                hint = suggest(key, known)
            raise UnknownField(f"Executor: unknown keyword '{key}'. {hint}")
        own = {key: keywords.pop(key) for key in keywords.keys() & _Settings.model_fields}
        settings = validated(_Settings, own, "Executor")
        request = RunRequest(
            name=settings.name or Path(sys.argv[0] if sys.argv else "").stem,
            workflow=Workflow([]),
            resource=validated(ResourceDescription, {"resource": resource, **keywords}, "Executor"),
            origin=paths.current_directory(),
            on_failure="stop_pipeline",  # Each has one stage, so this skips just what comes after a failure.
            resource_place="Executor: ",
            max_allocations=settings.max_allocations or 0,
            idle_timeout=settings.idle_timeout,
            idle_seconds=settings.idle_timeout or NO_IDLE_TIMEOUT,
            source=provenance.this_script(),
        )
        target.machine_of(request.resource, request.origin, request.resource_place)
        environments = Environments(settings.python_envs, request.origin, lambda _: "Executor: ")
        if not plan_hook.on_run:
            environments.build()
        self._run = CallRun(request, Calls(environments))
        self._functions = PackedFunctions(self._run.calls)
        self._last_directory: tuple[object, str] | None = None
        self._maps: dict[CallMap, None] = {}
        self._warned: set[object] = set()
        self._configure({})
        self._at_exit = self._end
        atexit.register(self._at_exit)

    @property
    def session(self) -> Path | None:
        """Returns the session's directory, from the first call on."""
        return self._run.session.directory if self._run.session else None

    @property
    def slots(self) -> int:
        """Returns how many calls with these options the job holds at once. It submits nothing."""
        if (job_plan := self._run.job_plan) is None:
            job_plan = rehearse.resolve_as_asked(
                replace(self._run.request, workflow=Workflow(_trial(self._template, "call")))
            )
        shape, limit = self._template.shape, self._template.limit
        most = max(1, sum(IdleJob(job.nodes, job.rules).at_once(shape) for job in self._jobs(job_plan)))
        return min(most, limit.most) if limit else most

    @property
    def _max_workers(self) -> int:
        """Returns `slots` under the standard library's name, by which Dask keeps so many calls in flight."""
        return self.slots

    def _jobs(self, job_plan: target.JobPlan) -> list[target.JobPlan]:
        """Returns all the jobs that can be running calls with these options at one time."""
        if (pools := job_plan.config.pools) is None:
            return [job_plan]
        allowed = (pool for pool in pools.pools if self._template.pool in ("", pool.name))
        return [job_plan.pools[pool.name] for pool in allowed for _ in range(pool.max_jobs)]

    def options(self, **fields: Any) -> "Executor":
        """Returns the same pool, for calls with these task fields.

        For example: `pool.options(ranks=8, gpus_per_rank=1).submit(f)`.
        """
        known = list(TaskFields.known_keys())
        for key in fields.keys() - known:
            raise UnknownField(f"options: a task has no field '{key}'. {suggest(key, known)}")
        if "arguments" in fields:
            raise UnknownField(
                "options: `arguments` is for a command. Give a function's to submit() or map()."
            )
        view = copy.copy(self)
        view._configure(self._fields | fields)
        return view

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> "concurrent.futures.Future[_T]":
        """Submits one call, and returns its future.

        The arguments are sent as they are now. A future among them arrives as its result, once that is there.
        """
        kind, packed = awaiting.with_arguments(self._run, self._prepare(fn), args, kwargs)
        return self._run.add(kind, [packed], partial(CallFuture, self._run))[0]

    def submit_task(self, task: Task, /) -> "concurrent.futures.Future[Task]":
        """Submits a task, and returns a future of that task, ended. It raises `CallFailed` unless the task is done."""
        if not isinstance(task, Task):
            raise EnTKTypeError(f"submit_task takes a Task, not {type(task).__name__}. Write {_SUBMIT_TASK}.")
        if self._fields:
            raise EnTKValueError(
                f"submit_task: options() is for functions. Give {', '.join(self._fields)} to the Task itself."
            )
        if task.state != states.INITIAL:
            raise EnTKValueError(
                f"{task.luid}: this has been submitted already. Make a new Task for each use."
            )
        run, arguments = self._run, ""
        run.check_open()
        awaiting.refuse_futures_as_text(task)
        compiler = Compiler(origin=str(run.request.origin), complete=self._complete)
        spec = compiler.task(task, task.luid)
        kind = awaiting.resolved(run, CallKind(_TASKS, spec, uid=task.uid), task.luid)
        kind = awaiting.after_its_inputs(run, kind)
        try:
            kind = replace(kind, template=self._admit(kind.template, _TASKS, compiler.warnings))
            if task.function is not None:
                function, context = (
                    run.calls.function(task.function, task),
                    run.calls.context(spec.python_env, ""),
                )
                kind = replace(kind, call=PythonCall(context, function, "", task.sandbox is not False))
                kind, arguments = awaiting.with_arguments(
                    run, kind, tuple(task.args), task.kwargs, sender=task
                )
        except OSError as error:
            raise cannot_store(error) from None
        return run.add_task(task, kind, arguments)

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[_T]:
        """Submits a call for each input, and returns an iterator over the results.

        It takes inputs only `buffersize` calls ahead of the results that have been read. `chunksize` is not used:
        short calls travel in chunks by themselves.
        """
        for key, number in (
            ("chunksize", chunksize),
            ("buffersize", 1 if buffersize is None else buffersize),
        ):
            if not isinstance(number, int) or number < 1:
                raise EnTKValueError(f"map: {key} must be a whole number from 1, not {number!r}.")
        deadline = None if timeout is None else time.monotonic() + timeout
        kind = self._prepare(fn)
        assert self._run.job_plan is not None
        jobs = self._jobs(self._run.job_plan)
        slots = sum(len(job.nodes) * len(next(iter(job.nodes.values())).usable_cpus) for job in jobs)
        calls = CallMap(self._run, kind, iterables, slots, buffersize)
        calls.fill()
        if calls.has_inputs:
            self._maps[calls] = None
        return calls.results(deadline, lambda ended: self._maps.pop(ended, None))

    def share(self, value: _T) -> _T:
        """Returns a snapshot to pass in place of `value`. The function gets the value as it was now."""
        self._start([])
        calls = self._run.calls
        try:
            packed = calls.pack(value, "share: the value", inline=0)
        except OSError as error:
            raise cannot_store(error) from None
        calls.generators.shared(packed)
        return cast(_T, Shared(packed, calls.store))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self._run.starter.is_another_process:
            return
        try:
            while self._maps:
                calls = self._maps.popitem()[0]
                if not cancel_futures and self._run.is_open:
                    calls.finish()
        except BaseException as error:
            self._run.abort(by_user=isinstance(error, KeyboardInterrupt))
            raise
        if cancel_futures:
            self._run.cancel_waiting()
        self._run.close(wait)
        if wait:
            atexit.unregister(self._at_exit)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Shuts the pool down, and after an exception cancels its calls first.

        Nobody will read their results, and waiting for them would cost the allocation.
        """
        if self._run.starter.is_another_process:
            return  # A forked child inherits the block and the exit handler, and not the run.
        if kind is not None and not (isinstance(error, SystemExit) and not error.code):
            self._run.abort(by_user=issubclass(kind, KeyboardInterrupt))
        self.shutdown()

    def _end(self) -> None:
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        self.__exit__(type(uncaught) if uncaught else None, uncaught, None)

    def _configure(self, fields: Mapping[str, Any]) -> None:
        spec = Compiler(complete=self._complete).task(Task(fields, uid="call", function=print), "options")
        self._kind = awaiting.resolved(self._run, CallKind("", spec), "options")
        self._template = self._kind.template
        self._fields, self._is_admitted = dict(fields), False

    def _complete(self, spec: TaskSpec, task: Task) -> TaskSpec:
        """Returns a task inside its Python environment, and with the command that runs its function if it has one."""
        calls, spec = self._run.calls, structs.replace(spec, files=())  # No run of these is incremental.
        return calls.environments.enter(spec) if task.function is None else calls.template(spec)

    def _prepare(self, fn: Callable[..., Any]) -> CallKind:
        """Returns all of a call of `fn` but its arguments. That is one object for as long as nothing changes."""
        if isinstance(fn, Task | str):
            raise EnTKTypeError(
                f"expected a function, not {type(fn).__name__}. For a program, write {_SUBMIT_TASK}."
            )
        if not callable(fn):
            raise EnTKTypeError(
                f"expected a function, not {type(fn).__name__}. Write submit(f, x), not submit(f(x))."
            )
        calls, template = self._run.calls, self._template
        label = name_of(fn)
        self._run.check_open()
        try:
            function = self._functions.packed(fn)
            if not self._is_admitted:
                self._admit(template, label)
                self._is_admitted = True
            context = calls.context(
                template.python_env, self._directory() if self._fields.get("sandbox", True) else ""
            )
        except OSError as error:
            raise cannot_store(error) from None
        kind = self._kind
        if kind.call and (kind.label, kind.call.context, kind.call.function) == (label, context, function):
            return kind
        in_sandbox = bool(
            template.sandbox or template.inputs or template.outputs or template.creates or template.results
        )
        call = PythonCall(context, function, "", in_sandbox, self._fields.get("ranks") is not None)
        self._kind = kind = replace(kind, label=label, call=call)
        return kind

    def _directory(self) -> str:
        """Returns the script's current directory. Finding the user's name for it costs more than a short call."""
        known, now = self._last_directory, (os.getcwd(), os.environ.get("PWD"))
        if known is None or known[0] != now:
            self._last_directory = known = now, str(paths.current_directory())
        return known[1]

    def _admit(self, spec: TaskSpec, label: str, warnings: Iterable[str] = ()) -> TaskSpec:
        """Starts the session if need be, and refuses a task that cannot run in its job. Returns the task, linked."""
        trial, origin = _trial(spec, label), self._run.request.origin
        # What it comes after may yet make its files.
        warnings = [*warnings, *(() if spec.after else files.check(Workflow(trial), origin))]
        # Those of the first task are among the job's own.
        of_commands = list(pitfalls.of_commands(trial, self._warned, origin))
        warnings += of_commands if self._run.job_plan else ()
        self._start(trial).admission.check(trial)
        for warning in (each for each in warnings if each not in self._warned):
            self._warned.add(warning)
            terminal.say(f"warning: {warning}")
        return structs.replace(trial[0].stages[0].tasks[0], after=spec.after, at_least=spec.at_least)

    def _start(self, trial: list[PipelineSpec]) -> target.JobPlan:
        if plan_hook.on_run:
            plan_hook.on_run(replace(self._run.request, workflow=Workflow(trial)))
        return self._run.start(trial)


def _trial(template: TaskSpec, label: str) -> list[PipelineSpec]:
    """Returns a workflow of one such call, by which the job is sized and checked."""
    alone = structs.replace(template, after=(), at_least=None)
    return Directory().link([PipelineSpec("Executor", (StageSpec("calls", (alone,), label),))])
