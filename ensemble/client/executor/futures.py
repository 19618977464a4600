"""Defines the futures of an `Executor`'s calls and tasks."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ensemble import states
from ensemble.client.executor.callbacks import Callback
from ensemble.client.manager.object_states import ObjectStates
from ensemble.exceptions import CallFailed
from ensemble.journal.task_state import TaskState
from ensemble.session import output
from ensemble.session.directory import Session
from ensemble.workflow.task import Task

if TYPE_CHECKING:
    from ensemble.client.executor.callrun import CallRun

_OUTPUT_LINES = 10


class FirstFailure(NamedTuple):
    """Holds the failure or the cancel that has left a task without a result: its own, or one upstream."""

    summary: CallFailed
    error: BaseException | None = None
    """What that task's own future raises."""

    def passed_on(self, name: str) -> CallFailed:
        """Returns the exception for the task of this name, which comes after it."""
        first = self.summary
        error = CallFailed(
            f"{name} was not run, since it comes after {first}", first.kind, first.rank, first.node
        )
        error.__cause__ = self.error
        return error


class Upstream:
    """Stands for a future to those that come after it. It has no result, so they keep none in memory."""

    __slots__ = ("failure", "is_awaited", "uid")

    def __init__(self, uid: str) -> None:
        self.uid, self.is_awaited = uid, False
        self.failure: FirstFailure | None = None


class _Unloaded:
    """Holds a result that the script may never ask for, since it is on its way to another call."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load: Callable[[], Any] | None = load
        self.value: Any = None
        self.error: CallFailed | None = None

    def loaded(self) -> "_Unloaded":
        if load := self._load:
            try:
                self.value = load()
            except CallFailed as error:
                self.error = error
            self._load = None
        return self


class CallFuture(Future[Any]):
    """Stands for one call. Canceling it withdraws the call, and its callbacks do not hold up other futures."""

    def __init__(self, run: "CallRun", uid: str) -> None:
        super().__init__()
        self.run, self.uid, self.upstream = run, uid, Upstream(uid)

    def result(self, timeout: float | None = None) -> Any:
        self._refuse_endless_wait()
        if type(value := super().result(timeout)) is not _Unloaded:
            return value
        if error := value.loaded().error:
            raise error
        return value.value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._refuse_endless_wait()
        if (error := super().exception(timeout)) is None and type(value := super().result()) is _Unloaded:
            return value.loaded().error
        return error

    def _refuse_endless_wait(self) -> None:
        if self.run.starter.is_another_process and not self.done():
            self.run.starter.refuse_another_process()

    def add_done_callback(self, fn: Callback) -> None:
        super().add_done_callback(partial(self.run.call_back, fn))

    def cancel(self) -> bool:
        if not self.run.withdraw(self):
            return self.cancelled()
        self.never_ran("the script canceled it")
        super().cancel()
        self.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`.
        return True

    def show(self, task: TaskState) -> None:
        """Takes note of its task's start or end."""

    def never_ran(self, why: str) -> None:
        """Takes note that it ends without a word from the pilot."""

    def succeed(self, task: TaskState) -> None:
        load = partial(self.run.calls.result, task)
        self.set_result(_Unloaded(load) if self.upstream.is_awaited else load())

    def error_of(self, task: TaskState) -> BaseException:
        """Returns what it raises for its task, which has ended and is not done."""
        return self.run.calls.failure(task)


class TaskFuture(CallFuture):
    """Stands for a `Task`, which it keeps up to date, and which is its result."""

    def __init__(self, run: "CallRun", task: Task, sandbox: str, uid: str) -> None:
        super().__init__(run, uid)
        self.task = task
        task.update(path=sandbox, state=states.SCHEDULED)

    def show(self, task: TaskState) -> None:
        assert self.run.session is not None, "a task has been submitted"
        objects = ObjectStates(self.run.request.on_failure)
        objects.shared, objects.load = str(self.run.session.shared), self.run.calls.result
        objects.show_task(self.task, task)

    def never_ran(self, why: str) -> None:
        self.task.update(exception=why, state=states.CANCELED)

    def succeed(self, task: TaskState) -> None:
        self.set_result(self.task)

    def error_of(self, task: TaskState) -> BaseException:
        error, own = self.run.calls.summary(task), super().error_of(task)
        error.__cause__ = own.__cause__ if isinstance(own, CallFailed) else own
        if error.__cause__ is None and task.attempts and self.run.session:
            error.__cause__ = _output_of(self.run.session, task)
        return error


class ProgramOutput(Exception):
    """Serves as the `__cause__` of a program's failure, and holds the end of what it has printed."""


def _output_of(session: Session, task: TaskState) -> ProgramOutput | None:
    lines: list[str] = []
    for stream in output.streams(session, task):
        if tail := output.tail(session, task, stream, _OUTPUT_LINES):
            lines += f"The end of {output.path(session, task, stream)}:", *(f"  {line}" for line in tail)
    return ProgramOutput("\n".join(lines)) if lines else None
