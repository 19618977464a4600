"""Links a pilot to a session with pools: brings it its orders, and does its share of coordinating the session."""

import logging
import threading
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

from ensemble.coordinator.core.policy import Policy
from ensemble.coordinator.role import Role
from ensemble.journal import records
from ensemble.journal.jobs import Job
from ensemble.journal.records import Record
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import PipelineState, StageState, TaskState
from ensemble.model.cause import Cause
from ensemble.pilot.core import events
from ensemble.pilot.summary_process import SummaryProcess
from ensemble.session import liveness, replaced
from ensemble.session.batch_duties import BatchDuties
from ensemble.session.job_statuses import UNCLAIMED
from ensemble.session.ownership import SessionJournal

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.4
_PAUSE_PER_JOB = 0.01
"""The coordinator looks at each job's files in each step, so it takes fewer steps with many."""
_DUTIES_PAUSE = 0.25
_LINGERING_SECONDS = 30
"""How long a job whose end is recorded may stay for the sake of the session."""
_LEAVING_SECONDS = 180
_TAKEN_FOR_DEAD = Cause("pilot", "the job was taken for dead, and its tasks run elsewhere")
_log = logging.getLogger(__name__)


class Link:
    """Follows the session's journal for one job.

    While the job works, `follow` and `do_duties` each run in a thread, until `stop` is set. `depart` comes after both.
    """

    def __init__(self, journal: SessionJournal, number: int) -> None:
        self.journal, self.stop = journal, threading.Event()
        self._session, self._host, self._state = journal.session, journal.session.host, journal.state
        self._job = journal.state.jobs[number - 1]
        self._role = Role(journal, number)
        self._duties = BatchDuties(self._session, self._state, self._may_submit, number)
        self._summary_process: SummaryProcess | None = None
        self._orders: list[events.Event] = []
        self._directories = [str(self._session.shared)]
        """Those that the last moves have taken files out of."""
        self._cause: Cause | None = None
        pools = self._state.pools.pools if self._state.pools else ()
        self.policy = Policy(pools=pools)
        """For the job's core."""
        self.expected = [task for task in self._state.tasks.values() if self._job.may_take(task.spec.pool)]
        """The tasks for which the job has to be ready, as far as they are known at its start."""
        if self._job.closing:
            self._orders.append(self._job.closing)
        if self._state.replaced_count:  # The nodes may remember the old names of what has just been moved.
            self._orders.append(events.MoveAside(0, (), self._directories))
        journal.summarizes_commits = False
        journal.listeners.append(self._note)

    def own_state(self) -> SessionState:
        """Returns a state for the job's core, which has no tasks yet."""
        return SessionState(
            jobs=[*self._state.jobs[: self._job.number - 1], replace(deepcopy(self._job), closing=None)]
        )

    def follow(self, post: Callable[..., None]) -> None:
        """Gives `post` the job's orders as they are committed, and coordinates the session if nobody else does."""
        pause = _SHORTEST_PAUSE
        while True:
            has_news = self.journal.read()
            self._post_orders(post)
            is_candidate = self._job.ended is None and (self._job.closing is None or self._role.is_held)
            if is_candidate and self._coordinate(stays=True):
                has_news = self.journal.read()
                self._post_orders(post)
            shortest = _SHORTEST_PAUSE + self._role.is_held * _PAUSE_PER_JOB * len(self._state.live_jobs)
            longest = 0.1 if self._role.awaits_client else _LONGEST_PAUSE
            pause = shortest if has_news else max(shortest, min(1.2 * pause, longest))
            if self._host.wait(self.stop, pause):
                return

    def do_duties(self) -> None:
        """Submits, cancels and asks about the other jobs while this pilot coordinates. A call can take a minute."""
        while not self._host.wait(self.stop, _DUTIES_PAUSE):
            if self._role.is_held:
                self._duties.attend()

    def depart(self, cause: Cause | None) -> None:
        """Sees that the job's end is recorded, and that another job or a client can go on with the session."""
        self._cause = cause
        self.journal.listeners.remove(self._note)
        deadline, pause = self._host.monotonic() + _LEAVING_SECONDS, _SHORTEST_PAUSE
        while self._host.monotonic() < deadline:
            self.journal.read()
            has_acted = self._coordinate(stays=False)
            self.journal.read()
            if self._role.is_held:
                has_acted |= self._duties.attend()
            if self._job.ended is not None:
                deadline = min(deadline, self._host.monotonic() + _LINGERING_SECONDS)
            if self._state.ended is not None or not (has_acted or self._is_still_needed()):
                break
            pause = _SHORTEST_PAUSE if has_acted else min(1.5 * pause, _LONGEST_PAUSE)
            self._host.sleep(pause)
        self._role.leave()
        self._keep_summary()

    def _is_still_needed(self) -> bool:
        state, role = self._state, self._state.role
        if self._job.ended is None:
            return True
        if role and role.job and state.jobs[role.job - 1].ended is None and not self._role.is_held:
            return False  # Its pilot has just shown that it is alive.
        if not self._role.is_held:
            return True
        jobs, statuses = state.live_jobs, self._duties.statuses
        # A pilot that is at work takes the role in a moment, or else is dead and has to be replaced.
        if any(job.has_pilot != (job.closing is not None) for job in jobs):
            return True
        if any(
            job.handle is None and self._may_submit(job) and statuses.of(job).status == UNCLAIMED
            for job in jobs
        ):
            return True
        is_backing_off = any(hold.kind == "backing_off" for hold in state.holds.values())
        may_submit = self._may_submit(self._job) and not liveness.has_live_client(self._session)
        return is_backing_off and not jobs and may_submit

    def _may_submit(self, job: Job) -> bool:
        settings = (self._job.settings, job.settings)
        # Whoever cancels all their jobs must not find new ones in the queue.
        cause = self._cause or (self._job.closing.cause if self._job.closing else None)
        return not (cause and cause.kind == "canceled") and all(
            each and each.job.submit_from_jobs for each in settings
        )

    def _coordinate(self, stays: bool) -> bool:
        has_committed = False
        try:
            has_committed = self._role.attend(stays)
        except (
            OSError
        ) as error:  # The job goes on with what it holds, and stops if its own journal is hit too.
            _log.warning("cannot write to the session's journal: %s", error.strerror)
            self._host.sleep(1)
        self._keep_summary()
        return has_committed

    def _keep_summary(self) -> None:
        """Has the process that keeps the summary run while this pilot coordinates."""
        if self._role.is_held:
            self._summary_process = self._summary_process or SummaryProcess(self._session, self._state)
            self._summary_process.start_if_due()
        elif self._summary_process:
            self._summary_process.stop()
            self._summary_process = None

    def _post_orders(self, post: Callable[..., None]) -> None:
        if self._orders:
            orders, self._orders = self._orders, []
            post(*orders)

    def _note(self, record: Record) -> None:
        if isinstance(record, records.TaskStarted | records.TaskEnded):
            return
        is_own = isinstance(record, records.JobRecord) and record.job == self._job.number
        match record:
            case records.TasksAssigned() if is_own:
                copies = copies_for_a_job(self._state, record.uids)
                self._orders.append(events.TasksGiven(copies, record.turns, record.ways))
            case records.JobClosing(why="own"):
                pass  # It is a pilot's report, and no order: the tasks of a preempted job go on.
            case records.TasksRecalled() | records.JobClosing() | records.JobShrinking() if is_own:
                self._orders.append(record)
            case records.JobEnded() if is_own:
                self._orders.append(events.StopRequested(_TAKEN_FOR_DEAD))
            case records.CancelAccepted(uids=None) if self._job.closing:  # It gets no second `JobClosing`.
                self._orders.append(events.StopRequested(record.cause))
            case records.CancelAccepted() if record.uids:
                self._orders.append(record)
            case records.MovesAssigned():
                moves = replaced.moves_due(self._session, self._state)
                self._directories = replaced.directories_left(self._session, moves)
                if is_own:
                    self._orders.append(events.MoveAside(record.count, moves, self._directories))
            case records.MovedAside() if record.count != self._job.moves:
                self._orders.append(events.MoveAside(0, (), self._directories))


def copies_for_a_job(state: SessionState, uids: tuple[str, ...]) -> list[TaskState]:
    """Returns copies of tasks, with stages and pipelines that have only their specs."""
    stages: dict[StageState, StageState] = {}
    copies = []
    for uid in uids:
        task = state.tasks[uid]
        if (stage := stages.get(task.stage)) is None:
            stage = stages[task.stage] = StageState(
                task.stage.spec, PipelineState(task.stage.pipeline.spec), 0
            )
        copies.append(replace(task, stage=stage))
    return copies
