"""Runs the session behind an `Executor`, on a thread that sends its calls to the pilot and settles their futures."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import BrokenExecutor, Future
from dataclasses import replace as revised
from functools import partial
from posixpath import normpath
from typing import Any, TypeVar

from msgspec.structs import replace

from ensemble import standby, terminal
from ensemble.client import resume
from ensemble.client.executor import batches
from ensemble.client.executor.batches import CallKind
from ensemble.client.executor.callbacks import Callback, Callbacks
from ensemble.client.executor.futures import CallFuture, FirstFailure, TaskFuture, Upstream
from ensemble.client.executor.promise import Promise
from ensemble.client.follow import Follower, Signals
from ensemble.client.forks import Starter
from ensemble.client.heartbeat import ClientHeartbeat
from ensemble.client.job import rehearse, target
from ensemble.client.job.request import RunRequest
from ensemble.client.python.calls import Calls
from ensemble.client.session_client import SessionClient
from ensemble.client.submit import submit
from ensemble.exceptions import CallFailed, EnTKError, Interrupted, Refused
from ensemble.journal import records
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.mirrors.feeds import Mirrors
from ensemble.model.cause import WITHDRAWN
from ensemble.model.states import DONE, FAILED
from ensemble.model.task import PipelineSpec
from ensemble.session.directory import Session
from ensemble.session.messages import Close, Update
from ensemble.text import count
from ensemble.views import phrases
from ensemble.views.progress import Progress
from ensemble.workflow.compile import Workflow
from ensemble.workflow.task import Task

_BATCH_SECONDS = 0.004
"""The follower's pause after an update, so that calls which are left are sent at its next turn."""


class AllocationEnded(BrokenExecutor, EnTKError):
    pass


class ShutDown(RuntimeError):
    pass


_Awaited = TypeVar("_Awaited", bound=CallFuture | Promise)


class _QuietProgress(Progress):
    """Shows only the queue and warnings: the terminal is the script's, and failures go to the futures."""

    def __enter__(self) -> "_QuietProgress":
        return self

    def note(self, record: records.Record) -> None:
        if type(record) in (records.Notice, records.NodeLost, records.NodesReady):
            super().note(record)

    def tick(self) -> None:
        pass


class CallRun:
    """Drives the session behind an `Executor`, and is the `Listener` of its follower.

    The script's threads add and withdraw calls under `_lock`. The follower's thread sends them as updates, and
    settles each future when the journal shows that its task has ended.
    """

    def __init__(self, request: RunRequest, calls: Calls) -> None:
        self.request, self.calls = request, calls
        self.state = _new_state()
        self.session: Session | None = None
        self.job_plan: target.JobPlan | None = None
        self.starter = Starter("Executor")
        self._signals = Signals()
        self._heartbeat = ClientHeartbeat()
        self._mirrors = Mirrors()
        self._callbacks = Callbacks()
        self._starting = threading.Lock()
        self._lock = threading.RLock()
        self._wake, self._over = threading.Event(), threading.Event()
        self._futures: dict[str, CallFuture | Promise] = {}
        self._unsent: dict[str, tuple[int, CallKind, str]] = {}
        self._withdrawn: list[str] = []
        self._awaited: dict[str, Sequence[Upstream]] = {}
        """By uid, what the open futures come after, if anything."""
        self.tasks: dict[str, Upstream] = {}
        """By uid, each `Task` that has been submitted."""
        self._client: SessionClient | None = None
        self._next_number, self._batch_numbers = 0, itertools.count(1)
        self._closing = self._close_sent = False
        self._broken = ""
        self._sent_at = -_BATCH_SECONDS
        self._thread: threading.Thread | None = None

    def start(self, trial: list[PipelineSpec]) -> target.JobPlan:
        """Submits the job, unless that has been done. The first call sizes it, where the user has not."""
        self.starter.refuse_another_process()
        with self._starting, contextlib.ExitStack() as stack:
            self.check_open()
            if self.job_plan:
                return self.job_plan
            self.starter.claim()
            stack.enter_context(standby.kept(self.request.resource.is_plain_localhost))
            request = revised(self.request, workflow=Workflow(trial))
            job_plan = rehearse.resolve_as_asked(request)
            job_plan.config = replace(job_plan.config, ends_with_client=True)
            with self._signals.caught(term=False):
                try:
                    self._client = client = submit(Workflow([]), job_plan, self._prepare, listener=self)
                except BaseException:
                    self._heartbeat.stop()
                    self.calls.forget_session()
                    self.state = _new_state()
                    raise
                self.session = session = client.session
                self.job_plan = job_plan
                self._mirrors.start(session)
                terminal.say(f"Session {session.directory}")
                follower = Follower(
                    client, self._signals, self, job_plan.warnings, _QuietProgress, self._wake
                )
                self._thread = threading.Thread(
                    target=self._serve, args=(follower,), name="ensemble", daemon=True
                )
                self._callbacks.start()
                self._thread.start()
        if self._signals.interrupts:
            self.close(wait=True)
            raise Interrupted("the user pressed Ctrl-C")
        return job_plan

    @property
    def is_open(self) -> bool:
        return not (self._closing or self._broken)

    def check_open(self) -> None:
        self.starter.refuse_another_process()
        if self._closing:
            raise ShutDown("cannot schedule new futures after shutdown")
        if self._broken:
            raise AllocationEnded(f"this Executor takes no more calls: {self._broken}. Make a new one.")

    def add(
        self, kind: CallKind, arguments: Iterable[str], make: Callable[[str], _Awaited]
    ) -> list[_Awaited]:
        """Queues a call for each of the packed `arguments`, and returns the futures that `make` builds from uids."""
        futures, generators = [], self.calls.generators
        with self._lock:
            self.check_open()
            is_first = not self._unsent
            failure = _first_failure(kind.awaited) if kind.template.at_least is None else None
            for upstream in kind.awaited:
                upstream.is_awaited = True
            for number, packed in enumerate(arguments, self._next_number):
                uid, self._next_number = kind.uid or batches.uid_of(number), number + 1
                futures.append(future := make(uid))
                if failure:  # The pilot may never have heard of what it comes after.
                    self._fail_unsent(future, failure)
                    continue
                if generators.may_warn and kind.call:
                    call = replace(kind.call, arguments=packed)
                    generators.sent(call, uid, kind.label, kind.template.shape.ranks)
                if kind.awaited:
                    self._awaited[uid] = kind.awaited
                self._unsent[uid], self._futures[uid] = (number, kind, packed), future
        if is_first:
            self._wake.set()
        return futures

    def add_task(self, task: Task, kind: CallKind, arguments: str) -> TaskFuture:
        """Does as `add` for a `Task`. Refuses one whose uid is taken."""
        assert self.session is not None, "the task has been admitted"
        sandbox = normpath(self.session.shared / (kind.template.sandbox or kind.uid))
        with self._lock:
            if kind.uid in self.tasks or kind.uid.startswith(batches.CALL_PREFIX):
                raise Refused(f"{task.luid}: the uid {kind.uid} is taken. Make a new Task for each use.")
            make: Callable[[str], TaskFuture] = partial(TaskFuture, self, task, sandbox)
            [future] = self.add(kind, [arguments], make)
            self.tasks[kind.uid] = future.upstream
        return future

    def withdraw(self, future: CallFuture | Promise) -> bool:
        """Takes a call back, and returns True, unless it has been seen to start or has ended.

        If it has started meanwhile, the pilot ends it.
        """
        if self.starter.is_another_process:
            return False
        with self._lock:
            if future.running() or self._futures.pop(future.uid, None) is None:
                return False
            self._awaited.pop(future.uid, None)
            if upstream := future.upstream if isinstance(future, CallFuture) else None:
                upstream.failure = FirstFailure(CallFailed(f"{future.uid}, which was canceled.", "canceled"))
            # The pilot has to know of one that others come after, in order to cancel those too.
            if (upstream and upstream.is_awaited) or self._unsent.pop(future.uid, None) is None:
                self._withdrawn.append(future.uid)
        self._wake.set()
        return True

    def call_back(self, callback: Callback, future: Future[Any]) -> None:
        """Calls a future's callback: at once, but never on the follower's thread."""
        if threading.current_thread() is self._thread:
            self._callbacks.put(callback, future)
        else:
            callback(future)

    def cancel_waiting(self) -> None:
        with self._lock:
            futures = list(self._futures.values())
        for future in reversed(futures):
            future.cancel()

    def close(self, wait: bool, for_callbacks: bool = True) -> None:
        """Takes no more calls. The allocation is given back when the last one has ended."""
        with self._starting, self._lock:
            self._closing = True
        self._wake.set()
        if wait and self._thread and self._thread is not threading.current_thread():
            try:
                self._over.wait()
                if for_callbacks:
                    self._callbacks.join()
            except KeyboardInterrupt:
                self.abort(by_user=True)
                raise

    def abort(self, by_user: bool) -> None:
        """Gives the allocation back now. A further Ctrl-C only cuts the wait for the batch system short."""
        with self._signals.caught(term=False):
            if by_user:
                self._signals.interrupts += 1
            self._signals.stop.set()
            self.cancel_waiting()
            self.close(wait=True, for_callbacks=False)

    # The follower calls these two, on the thread.

    def note(self, record: records.Record) -> None:
        match record:
            case records.TaskStarted():
                with self._lock:
                    if (future := self._futures.get(record.uid)) and not future.running():
                        future.set_running_or_notify_cancel()
                        if isinstance(future, TaskFuture):
                            future.show(self.state.tasks[record.uid])
            case records.TaskEnded():
                # What has ended is forgotten, so that a million calls take the memory of a thousand.
                self._settle(self.state.tasks.pop(record.uid))
            case records.PipelineAdded():
                # Each has a future already, and making them together is much quicker than at their starts.
                for stage in self.state.pipelines[record.pipeline.uid].stages:
                    for sweep in stage.sweeps:
                        if sweep.rest.copies == len(sweep.positions):
                            self.state.load_rest(sweep, sweep.positions)
            case records.PipelineEnded():
                del self.state.pipelines[record.pipeline]
                self.state.sweeps = [each for each in self.state.sweeps if each.pipeline != record.pipeline]
            case records.SessionEnded() if record.cause:
                self._fail_remaining(record.cause.message)

    def act(
        self, say: Callable[[str], None], interruptible: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> bool:
        assert self._client is not None and self.job_plan is not None, "the thread starts after the session"
        with self._lock:
            if self._batch_is_growing():
                return False
            unsent, self._unsent = self._unsent, {}
            withdrawn, self._withdrawn = self._withdrawn, []
            closing, idle = self._closing, not self._futures
        if unsent or withdrawn:
            added = batches.pipelines(unsent, self._batch_numbers)
            self._client.send(Update(added, canceled=tuple(withdrawn), groups=batches.groups(unsent)))
            self._sent_at = time.monotonic()
            return True
        if closing and idle and not self.state.started and self.job_plan.setting == "submitted":
            self._signals.stop.set()  # Nothing is left to wait in the queue for.
            return True
        if closing and not self._close_sent:
            self._close_sent = True
            self._client.send(Close())
            return True
        return False

    def _prepare(self, session: Session) -> None:
        self.calls.use()
        self.calls.open(session)
        self._heartbeat.start(session)

    def _batch_is_growing(self) -> bool:
        """Returns whether to leave the unsent calls for the follower's next turn, since an update has just gone.

        A loop of `submit` would otherwise make a file and a pipeline of every few calls.
        """
        is_early = time.monotonic() < self._sent_at + _BATCH_SECONDS
        return bool(self._unsent) and is_early and not (self._withdrawn or self._closing)

    def _serve(self, follower: Follower) -> None:
        """Follows the session on the thread, through further jobs, until the `Executor` is shut down or broken."""
        why = "its job has ended"
        try:
            follower.follow()
            while self._awaits_work():
                assert self.job_plan is not None
                resume.renew(follower, self.job_plan, self._heartbeat.start)
                follower.follow()
        except Exception as error:
            why = f"the script lost track of its session: {error}"
        except KeyboardInterrupt:
            pass  # From `await_the_end`, once the run has been stopped.
        finally:
            self._fail_remaining(why)
            follower.client.journal.release()
            self._callbacks.close()
            self._heartbeat.stop()
            if (failed := self.state.counts[FAILED]) and not self._signals.stop.is_set():
                with contextlib.suppress(OSError):  # The session's directory may be gone.
                    name = phrases.handle(follower.session)
                    terminal.say(
                        f"{count(failed, 'task' if self.tasks else 'call')} failed. Next: ensemble inspect {name}"
                    )
            self._mirrors.close()
            self._over.set()

    def _awaits_work(self) -> bool:
        """Waits, after an allocation has been idle for too long, and returns whether there is a call for a new one."""
        while not (self._broken or self._signals.stop.is_set()):
            with self._lock:
                if self._futures or self._closing:
                    return bool(self._futures)
            self._wake.wait()
            self._wake.clear()
        return False

    def _settle(self, task: TaskState) -> None:
        """Gives the result or the exception of a task that has ended to its future."""
        with self._lock:
            awaited = self._awaited.pop(task.spec.uid, ())
            if (future := self._futures.pop(task.spec.uid, None)) is None:
                return
        try:
            if isinstance(future, CallFuture):
                future.show(task)
            if task.state != DONE:
                future.set_exception(self._error_of(task, future, awaited))
            elif isinstance(future, CallFuture):
                future.succeed(task)
            else:
                future.set_result(partial(self.calls.result, task))
        except BaseException as error:  # Whatever it is, the future must not stay open.
            future.set_exception(error)

    def _error_of(
        self, task: TaskState, future: CallFuture | Promise, awaited: Sequence[Upstream]
    ) -> BaseException:
        """Returns the exception for a task that is not done, and keeps its first cause for those that come after it."""
        was_skipped = task.cause is not None and (task.cause.kind == "skipped" or task.cause == WITHDRAWN)
        if first := _first_failure(awaited) if was_skipped else None:
            error: BaseException = first.passed_on(task.path)
        elif isinstance(future, Promise):
            return self.calls.failure(task)
        else:
            first = FirstFailure(self.calls.summary(task), error := future.error_of(task))
        if isinstance(future, CallFuture):
            future.upstream.failure = first
        return error

    def _fail_unsent(self, future: CallFuture | Promise, first: FirstFailure) -> None:
        error = first.passed_on(future.uid)
        if isinstance(future, CallFuture):
            future.upstream.failure = first
            future.never_ran(str(error))
        future.set_exception(error)

    def _fail_remaining(self, why: str) -> None:
        """Refuses further calls, and fails the futures of those that have not ended."""
        with self._lock:
            self._broken = self._broken or why
        for task in [task for task in self.state.tasks.values() if task.ended]:
            self._settle(task)
        with self._lock:
            left, self._futures = self._futures, {}
            self._unsent.clear()
        cause = self.state.cause
        for future in left.values():
            message = f"{future.uid} was not run: {cause.full_message if cause else why}"
            if isinstance(future, CallFuture):
                future.never_ran(message)
            future.set_exception(CallFailed(message, cause.kind if cause else "pilot"))


def _first_failure(awaited: Iterable[Upstream]) -> FirstFailure | None:
    return next((each.failure for each in awaited if each.failure), None)


def _new_state() -> SessionState:
    # A call that is done goes to its future at once, and is then forgotten.
    return SessionState(packs_copies=False)


def cannot_store(error: OSError) -> Refused:
    return Refused(
        f"cannot store the call's arguments in the session: {error.strerror or error}. Check the quota."
    )
