"""Watches the live jobs: what room each has, and since when it has been idle or queued."""

from collections.abc import Iterable, Mapping
from functools import partial

from ensemble.coordinator.core.assignment import Assignment
from ensemble.coordinator.core.ready_tasks import TaskClass
from ensemble.coordinator.core.scaler import forecast
from ensemble.coordinator.core.scaler.backlog import Kind, Work
from ensemble.coordinator.core.scaler.room import NewJobs, Nodes, Room, nodes_of
from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal.jobs import Job
from ensemble.journal.pools import Pools
from ensemble.model.states import QUEUED

_TRANSFER_SECONDS = 30
"""So long an idle job waits for ready tasks that it could run, which another job may have to return first."""
_QUEUE_PATIENCE = 30
"""For so many seconds, a queued job keeps other pools from submitting for the same work."""


class LiveJobs:
    """Answers what scaling asks about single jobs. A successor starts its waits anew."""

    def __init__(self, context: StepContext, assignment: Assignment, pools: Pools) -> None:
        self._context, self._assignment, self.pools = context, assignment, pools
        # Tasks without `pool` should not hold GPU nodes while others would do.
        in_order = sorted(pools.pools, key=lambda pool: bool(pool.node.gpus))
        self.new = {pool.name: NewJobs(pool) for pool in in_order}
        """By pool, in the order in which the pools are offered work."""
        self.all: list[Job] = []
        """The caller adds those that it requests."""
        self.idle_since: dict[int, float] = {}
        self._queued_since: dict[int, float] = {}
        self._offered_since: dict[int, float] = {}
        """Since when an idle job has had a share of the ready work, without getting any."""
        self._nodes: dict[int, tuple[int, Nodes]] = {}
        """By job, how many nodes it had lost or released when the scheduler was asked, and the answers."""
        self._timers: set[float] = set()

    def look(self) -> None:
        """Takes in how the jobs stand now."""
        now, live = self._context.now, self._context.state.live_jobs
        self.all = live
        idle = (job.number for job in live if job.takes_work and not self.holds_tasks(job))
        self.idle_since = {number: min(now, self.idle_since.get(number, now)) for number in idle}
        self._queued_since = {
            job.number: min(now, self._queued_since.get(job.number, job.submitted)) for job in live
        }
        self._nodes = {job.number: self._nodes[job.number] for job in live if job.number in self._nodes}

    def of_pool(self, name: str) -> list[Job]:
        return [job for job in self.all if job.pool == name and not job.is_joined]

    def holds_tasks(self, job: Job) -> bool:
        """Returns whether the job has tasks, or the files of replaced results to move aside."""
        return bool(self._assignment.held_by(job)) or job.moves > self._context.state.moved_aside_count

    def room_in(self, job: Job) -> Room | None:
        """Returns the room in a job if it were empty: as it has reported, or else as it was requested."""
        if job.ready is None:
            new = None if job.is_joined else self.new.get(job.pool)
            return new.room(job.size.nodes, job.size.minutes) if new and job.size else None
        gone = len(job.lost) + len(job.released)
        if job.number not in self._nodes or self._nodes[job.number][0] != gone:
            self._nodes[job.number] = gone, nodes_of(job)
        seconds = forecast.seconds_left(job, self._context.now)
        accepts = partial(self._accepts, job) if job.takes_work else None
        return Room(self._nodes[job.number][1], job.pool or None, seconds, accepts)

    def suits_any(self, job: Job, kinds: Iterable[Kind]) -> bool:
        return (room := self.room_in(job)) is not None and any(map(room.suits, kinds))

    def note_shares(self, taken: Mapping[int, Work]) -> None:
        """Notes since when each idle job has had a share of the ready work that it could have been given."""
        state, now, since = self._context.state, self._context.now, self._offered_since
        are_held = any(kind.count("held") for work in taken.values() for kind in work)
        # No task is assigned during its pause before a retry, or while files are being moved aside.
        if state.moved_aside_count < state.replaced_count or not (self._assignment.ready_count or are_held):
            self._offered_since = {}
            return
        idle = (job for job in self.all if job.number in self.idle_since)
        offered = (job.number for job in idle if taken.get(job.number) or self.is_passed_over(job))
        self._offered_since = {number: min(now, since.get(number, now)) for number in offered}
        for time in self._offered_since.values():
            self.has_come(time + _TRANSFER_SECONDS)

    def is_passed_over(self, job: Job) -> bool:
        """Returns whether an idle job has waited for its share for so long that it is not going to get it."""
        since = self._offered_since.get(job.number) if job.number in self.idle_since else None
        return since is not None and self.has_come(since + _TRANSFER_SECONDS)

    def is_on_its_way(self, job: Job) -> bool:
        return job.ready is None and not (job.closing or job.is_joined or self.is_behind_another(job))

    def is_behind_another(self, job: Job) -> bool:
        if not (job.state == QUEUED and job.size and job.size.after):
            return False
        before = self._context.state.jobs[job.size.after - 1]
        return before.ended is None and not before.closing

    def is_overdue(self, job: Job) -> bool:
        """Returns whether the job has been queued for so long that other pools should not wait for it."""
        since = self._queued_since.get(job.number, self._context.now)
        return job.state == QUEUED and self.has_come(since + _QUEUE_PATIENCE)

    def has_come(self, time: float) -> bool:
        """Returns whether it is so late. If not, a timer has the coordinator take a step then."""
        if self._context.now >= time:
            return True
        if time not in self._timers:
            self._timers.add(time)
            self._context.at(time, partial(self._timers.discard, time))
        return False

    def _accepts(self, job: Job, kind: Kind) -> bool:
        """Returns False for a shape that the job has returned as unfit, whatever its nodes seem to have."""
        return self._assignment.may_take(job, TaskClass(kind.pool, kind.shape, 0))
