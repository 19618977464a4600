"""Answers clients' requests, in the same way for a sole pilot and for the coordinator of several."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from ensemble.coordinator.core.edits import Edits
from ensemble.coordinator.core.flow import Flow
from ensemble.coordinator.core.idling import Idling
from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal import records
from ensemble.journal.task_state import TaskState
from ensemble.model.cause import WITHDRAWN, Cause
from ensemble.session import messages, work_requests


class AnsweringCore(ABC):
    """Is the part of a core that applies requests. A subclass knows where the tasks are, and how to stop them."""

    _context: StepContext
    _flow: Flow
    _edits: Edits
    _idling: Idling
    _has_client = True

    @property
    def awaits_client(self) -> bool:
        return bool(self._flow.held) or self._idling.is_idle

    def _on_request(self, request: messages.Request) -> None:
        """Applies a request and records its answer, if it is its sender's next."""
        context, message = self._context, request.message
        if request.number != context.state.answered.get(request.sender, 0) + 1 or self._leaves_open(request):
            return
        if isinstance(message, messages.Join):
            self._on_join(request, message)
        elif isinstance(message, messages.Revise):
            self._on_edit(request, message)
        elif isinstance(message, work_requests.KINDS):
            self._on_work(request)
        else:
            self._answer_at_once(request)

    def _answer_at_once(self, request: messages.Request) -> None:
        context, refusal = self._context, ""
        match message := request.message:
            case messages.Update() if not (refusal := self._flow.refusal(message)):
                self._flow.update(message)
                self._expect_work()
                self._cancel_tasks(message.canceled, WITHDRAWN)
            case messages.Close():
                context.record(records.ScriptFinished(context.now))
            case messages.Cancel(uids=None):
                self._cancel_session(Cause("canceled", message.reason))
            case messages.Cancel():
                self._cancel_tasks(message.uids or (), Cause("canceled", message.reason))
        context.record(records.RequestAnswered(context.now, request.sender, request.number, refusal))

    def _on_edit(self, request: messages.Request, edit: messages.Revise) -> None:
        if edit.by_script:
            self._has_client = True
            self._idling.on_new_client()
        self._edits.accept(request, edit)

    def _on_work(self, request: messages.Request) -> None:
        context = self._context
        self._expect_work()
        for record in work_requests.answer(context.state, request, context.now):
            context.record(record)
            if isinstance(record, records.PipelineAdded):
                self._flow.take_in(context.state.pipelines[record.pipeline.uid])

    def _on_client_gone(self) -> None:
        self._has_client = False
        self._idling.on_client_gone()

    def _expect_work(self) -> None:
        self._idling.on_work()

    def _end_work_but_stay(self, why: str) -> None:
        """Ends all work after a failure, in a session that is kept open: the user is about to mend what has failed."""
        left = [task for task in self._context.state.unfinished_tasks() if not task.due]
        under_way = [task.spec.uid for task in left if self._is_under_way(task)]
        others = [task.spec.uid for task in left if not self._is_under_way(task)]
        self._cancel_tasks(under_way, Cause("canceled", why))
        self._cancel_tasks(others, Cause("skipped", why))

    @abstractmethod
    def _leaves_open(self, request: messages.Request) -> bool:
        """Returns whether a request comes too late. Its sender then sees the end, and asks for another job."""

    @abstractmethod
    def _on_join(self, request: messages.Request, join: messages.Join) -> None: ...

    @abstractmethod
    def _is_under_way(self, task: TaskState) -> bool: ...

    @abstractmethod
    def _cancel_tasks(self, uids: Iterable[str], cause: Cause) -> None: ...

    @abstractmethod
    def _cancel_session(self, cause: Cause) -> None: ...
