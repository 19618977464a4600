"""Makes the coordinator's decisions: reports and requests go in, and records come out."""

from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import count

from ensemble.coordinator.core import policy
from ensemble.coordinator.core.answering import AnsweringCore
from ensemble.coordinator.core.assignment import Assignment
from ensemble.coordinator.core.edits import Edits
from ensemble.coordinator.core.events import ClientGone, StopRequested
from ensemble.coordinator.core.flow import Flow
from ensemble.coordinator.core.idling import Idling
from ensemble.coordinator.core.policy import Policy
from ensemble.coordinator.core.scaling import Scaling
from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal import records, reports
from ensemble.journal.jobs import Job
from ensemble.journal.records import Record
from ensemble.journal.reports import Report
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.states import CANCELED, FAILED, RUNNING, WAITING
from ensemble.readiness import timing
from ensemble.session import messages, work_requests

Event = Report | messages.Request | StopRequested | ClientGone
_ONCE_A_SESSION = ("unpinned", "gpus", "skipped", "misplaced", "launcher", "node-local", "colocate")
"""The topics of the notices that are about the tasks or the site, and so would come from every job."""


class CoordinatorCore(AnsweringCore):
    """Decides for a session with pools which tasks are ready, and when it ends. It is built from the state alone.

    `Assignment` gives the ready tasks to jobs, and `Scaling` sees to the jobs.

    Invariants:
    - The core changes `state` only by applying records, and `step` returns each of them, in that order.
    - A task that a job holds changes only by that job's records, or with its end. So a report is never outdated.
    - No task is assigned while the session is being stopped, an edit waits, or replaced results are to be moved.
    - The session ends only when all its jobs have. After that, `step` returns nothing.
    """

    def __init__(self, state: SessionState, rules: Policy, session: str) -> None:
        """`session` is the session's directory."""
        self.state, self._policy, self._session = state, rules, session
        self._context = StepContext(state)
        self._edits = Edits(self._context)
        self._has_recalled = False
        """Whether the jobs have been told to make way for the edit that waits."""
        self._idling = Idling(self._context, rules, self._give_back)
        self._is_given_back = False
        self._turns = count(1)
        self._noted = 0
        """How many of the step's records `_scaling` has seen."""
        self._build()

    def _build(self) -> None:
        """Derives from the state all that depends on the workflow."""
        context = self._context
        self._flow = Flow(context, self._policy.on_failure)
        self._assignment = Assignment(context)
        self._scaling = Scaling(context, self._assignment, self._session, self._policy.on_failure)
        self._noted = len(context.actions)
        self._admitted: set[TaskState] = set()
        """The waiting tasks that pause, are held back by their `max_running`, or are with `_assignment` or a job."""
        self._admissible = deque(task for task in self.state.tasks.values() if task.state == WAITING)
        for task in self._admissible:
            if task.holder:
                self._flow.limits.count(task)

    def step(self, now: float, batch: Iterable[Event]) -> list[Record]:
        """Takes in the events, assigns what is ready, brings the jobs in line, and returns the records."""
        context, state = self._context, self.state
        context.now, context.actions, self._noted = now, [], 0
        if state.ended is not None:
            return []
        for event in batch:
            self._handle(event)
        context.fire_timers()
        if self._edits.is_waiting and not state.cancellation:
            self._advance_edit()
        if not (state.cancellation or self._edits.is_waiting):
            self._admit_what_is_ready()
            if self._are_replaced_results_aside():
                self._assignment.assign()
            self._scale_or_finish()
        if state.cancellation or self._is_given_back:
            self._end_session()
        self._tell_scaling()
        return context.actions

    def _handle(self, event: Event) -> None:
        match event:
            case Report():
                self._on_report(event)
            case messages.Request():
                self._on_request(event)
            case StopRequested():
                self._cancel_session(event.cause)
            case ClientGone():
                self._on_client_gone()

    def _on_report(self, report: Report) -> None:
        job = self.state.jobs[report.job - 1]
        if job.ended is not None:
            return
        failures = [why for record in report.records if (why := self._take_in(record, job))]
        if report.end:
            for record in reports.ending(report.end, self._assignment.held_by(job)):
                self._take_in(record, job)
        if failures:
            self._stop_for_failure(failures[0])

    def _take_in(self, record: Record, job: Job) -> str:
        """Applies a record of a job. Returns why all work ends with it, if it does."""
        tasks = self.state.tasks
        if isinstance(record, records.Notice) and any(_repeats(record, each) for each in self.state.notices):
            return ""
        self._context.record(record)
        self._assignment.note(record, job)
        if isinstance(record, records.TaskEnded):
            self._admitted.discard(task := tasks[record.uid])
            self._flow.task_ended(task)
            if record.state == FAILED:
                return policy.reason_to_stop(task, self.state, self._policy)
        elif isinstance(record, records.TasksReturned):
            for uid in record.uids:
                self._admitted.discard(task := tasks[uid])
                self._flow.limits.stop_counting(task)
                if cause := self.state.canceled_tasks.get(uid):
                    self._cancel_free_task(task, cause)
                else:
                    self._admissible.append(task)
        return ""

    def _leaves_open(self, request: messages.Request) -> bool:
        return bool(self.state.cancellation) and isinstance(
            request.message, (messages.Join, *work_requests.KINDS)
        )

    def _on_join(self, request: messages.Request, join: messages.Join) -> None:
        context = self._context
        context.record(joined := join.request(context.now, len(self.state.jobs) + 1, self._session))
        context.record(
            records.RequestAnswered(context.now, request.sender, request.number, job=joined.number)
        )

    def _expect_work(self) -> None:
        super()._expect_work()
        self._is_given_back = False

    def _is_under_way(self, task: TaskState) -> bool:
        return bool(task.holder)

    def _cancel_tasks(self, uids: Iterable[str], cause: Cause) -> None:
        held = []
        for uid in uids:
            if (task := self.state.tasks.get(uid)) and task.holder:
                held.append(uid)
            elif task and task.ended is None:
                self._cancel_free_task(task, cause)
        if held:
            self._context.record(records.CancelAccepted(self._context.now, cause, tuple(held)))

    def _cancel_free_task(self, task: TaskState, cause: Cause) -> None:
        self._assignment.withdraw(task)
        self._admitted.discard(task)
        self._context.record(
            records.TaskEnded(self._context.now, task.spec.uid, CANCELED, AttemptEnd(cause=cause))
        )
        self._flow.task_ended(task)

    def _advance_edit(self) -> None:
        """Has the jobs stop the stale tasks and return all that wait, and applies the edit once they have."""
        context, edits = self._context, self._edits
        held = {job.number: list(self._assignment.held_by(job)) for job in self.state.live_jobs}
        for number, tasks in () if self._has_recalled else held.items():
            for is_stale in (True, False):
                if uids := tuple(task.spec.uid for task in tasks if edits.makes_stale(task) == is_stale):
                    context.record(records.TasksRecalled(context.now, uids, is_stale, job=number))
        self._has_recalled = True
        if all(
            task.state == RUNNING and not edits.makes_stale(task) for each in held.values() for task in each
        ):
            edits.apply()
            self._has_recalled = False
            self._build()
            self._expect_work()

    def _are_replaced_results_aside(self) -> bool:
        """Returns whether tasks may start. If not, it sees that one job is at the moves.

        They are work like a task's, since a process that has only lost the role could move a new sandbox.
        """
        state, context = self.state, self._context
        if state.moved_aside_count >= state.replaced_count:
            return True
        jobs = state.live_jobs
        if not any(job.moves > state.moved_aside_count for job in jobs) and (
            job := next((job for job in jobs if job.takes_work), None)
        ):
            context.record(records.MovesAssigned(context.now, state.replaced_count, job=job.number))
        return False

    def _admit_what_is_ready(self) -> None:
        flow, now = self._flow, self._context.now
        self._admissible += flow.ready()
        while self._admissible:
            task = self._admissible.popleft()
            if task.state != WAITING or task.holder or task in self._admitted:
                continue
            self._admitted.add(task)
            # The attempt's end is by another clock.
            pause = min(timing.pause(task), timing.retry_time(task) - now) if task.failed_attempts else 0
            if pause > 0:
                self._context.at(now + pause, partial(self._end_pause, task, self._admitted))
            else:
                self._admit(task)
        for task, _ in flow.limits.due():
            flow.limits.count(task)
            self._assignment.add(task, self._way_of(task))

    def _end_pause(self, task: TaskState, admitted: set[TaskState]) -> None:
        if admitted is self._admitted and task in admitted:  # Neither an edit nor a cancel has come between.
            self._admit(task)

    def _admit(self, task: TaskState) -> None:
        way = self._way_of(task)
        if task.spec.limit:
            self._flow.limits.hold(task, way, next(self._turns))
        else:
            self._assignment.add(task, way)

    def _way_of(self, task: TaskState) -> float:
        """Returns the task's way, which with pools is its `duration` even in a workflow without `after`.

        Long tasks thus start side by side, and do not each keep a job or a node of its own in the tail.
        """
        return self._flow.ways.of(task, task.spec.duration)

    def _scale_or_finish(self) -> None:
        state, flow = self.state, self._flow
        if not (state.counts[RUNNING] or state.counts[WAITING] or (flow.held and self._has_client)):
            if flow.open or flow.dependents.held:
                self._cancel_session(policy.standstill_cause((), flow))
            elif self._policy.keeps_open and not state.live_jobs:
                self._give_back()  # Nobody would be there to take further work.
            else:
                self._idling.on_nothing_to_do()
        if not (state.cancellation or self._is_given_back):
            self._tell_scaling()
            if cause := self._scaling.decide(expects_work=bool(flow.held) or self._idling.expects_work):
                self._cancel_session(cause)

    def _tell_scaling(self) -> None:
        for record in self._context.actions[self._noted :]:
            self._scaling.note(record)
        self._noted = len(self._context.actions)

    def _give_back(self) -> None:
        self._is_given_back = True

    def _stop_for_failure(self, why: str) -> None:
        if self._policy.keeps_open:
            self._end_work_but_stay(why)
        else:
            self._cancel_session(Cause("skipped", why))

    def _cancel_session(self, cause: Cause) -> None:
        if self._policy.keeps_open and self._idling.is_idle:
            self._give_back()  # Nothing is cut short, so the session ends as its tasks have.
        elif not self.state.cancellation:
            self._context.record(records.CancelAccepted(self._context.now, cause))

    def _end_session(self) -> None:
        """Tells all jobs to end, and ends the session once they have."""
        context, state = self._context, self.state
        for job in (jobs := state.live_jobs):
            if job.closing is None:
                context.record(records.JobClosing(context.now, "session", state.cancellation, job=job.number))
        if not jobs:
            context.record(policy.session_end(state, context.now, state.cancellation))


def _repeats(notice: records.Notice, earlier: records.Notice) -> bool:
    return notice.message == earlier.message or (
        notice.topic == earlier.topic and notice.topic in _ONCE_A_SESSION
    )
