"""Shares the work out among the live jobs, to find what is left for new ones and which of them have none."""

from collections.abc import Sequence

from ensemble.coordinator.core.scaler.backlog import Backlog, Standing, Work
from ensemble.coordinator.core.scaler.live_jobs import LiveJobs
from ensemble.coordinator.core.scaler.room import Room
from ensemble.journal.jobs import Job

_RUNNING: tuple[Standing, ...] = "running", "ending"


class Shares:
    """Holds which job would take which work, at one moment. Only `Assignment` really gives tasks to jobs."""

    def __init__(self, backlog: Backlog, jobs: LiveJobs, wait: float) -> None:
        """A new job is taken to start after the `wait`."""
        self._room_in = jobs.room_in
        self.ready = backlog.work("held", "free", beside=_RUNNING)
        self.taken: dict[int, Work] = {}
        """By job, what it would start: now, or by the time that a new job could."""
        self.held = backlog.by_job("held")
        """By job, the waiting tasks that it really has."""
        self.running = backlog.by_job("running")
        self.ending = ending = backlog.by_job("ending")
        stays = backlog.by_job("running")
        for number, work in ending.items():
            self.running[number] = self.running.get(number, Work()) + work
        working = [job for job in jobs.all if job.takes_work and not jobs.is_passed_over(job)]
        working.sort(key=lambda job: not jobs.holds_tasks(job))
        rooms = {job.number: room for job in working if (room := jobs.room_in(job))}
        self.left_now = self.ready.copy()
        """The ready work for which no running job has room."""
        for number, room in rooms.items():
            room.fill(self.running.get(number, Work()))
            self.taken[number] = room.take(self.left_now)
        self._left_later = self.left_now + (
            backlog.work("held", "free", "soon", beside=("running",)) - self.ready
        )
        for job in jobs.all:
            if job.closing or _ends_within(job, rooms.get(job.number), wait):
                rooms.pop(job.number, None)
                # What it is about to start may be cut off too, unless that is known to end in time.
                starts = self.taken.get(job.number, Work())
                self._left_later += stays.get(job.number, Work())
                self._left_later += Work({kind: count for kind, count in starts.items() if not kind.seconds})
        for number, room in rooms.items():
            room.fill(ending.get(number, Work()), -1)
            room.seconds -= wait
            self.taken[number] += room.take(self._left_later)

    def left_for(self, own: Sequence[Job], others: Sequence[Job]) -> Work:
        """Returns the work that remains for a new job, after a pool's `own` queued jobs and those `others`.

        The shares of its own do not depend on the others, since nobody knows which will start first.
        """
        now, later = self.left_now.copy(), self._left_later.copy()
        for job in own:
            self.taken[job.number] = self._take(job, now) | self._take(job, later)
        for job in others:
            self._take(job, later)
        return later

    def _take(self, job: Job, work: Work) -> Work:
        room = self._room_in(job) if work else None
        return room.take(work) if room else Work()


def _ends_within(job: Job, room: Room | None, wait: float) -> bool:
    if room is None or job.deadline is None or job.started is None:
        return False
    # A job that is shorter than the wait would otherwise call for its successor as it starts.
    return room.seconds < min(wait, (job.deadline - job.started) / 2)
