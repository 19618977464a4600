"""Plays the coordinator of a session with pools, whenever that role falls to this process.

A pilot keeps the role until its job ends. A client, or a pilot whose job has ended, only steps in while no pilot
has it. Taking it from one that merely seems dead does no harm: only one of them can commit.
"""

import contextlib

from ensemble.collector import collector_paused
from ensemble.coordinator.core.decisions import CoordinatorCore, Event
from ensemble.coordinator.core.policy import Policy
from ensemble.coordinator.inbox import Inbox
from ensemble.journal import records
from ensemble.journal.writer import Superseded
from ensemble.session import liveness, requests
from ensemble.session.job_reports import JobReports
from ensemble.session.job_signs import GONE, JobSigns
from ensemble.session.ownership import SessionJournal

_PULSE = "coordinating."
_PULSE_SECONDS = 2
_LOOK_SECONDS = 1
_SILENCE_SECONDS = 12
_TASKS_PER_SECOND = 10_000
"""Fewer than a new coordinator takes in before its first pulse."""


class Role:
    """Takes the role when it is free, and does a step of it at each call of `attend`."""

    def __init__(self, followed: SessionJournal, job: int = 0) -> None:
        """`followed` is a journal that the caller keeps reading. `job` is the one whose pilot this process is."""
        self._followed, self._session, self._job = followed, followed.session, job
        self._host = followed.session.host
        self._term: _Term | None = None
        self._told: list[Event] = []
        self._losses = 0
        self._pulses, self._next_pulse = 0, 0.0
        self._seen: object = None
        self._seen_at: float = 0
        self._next_look: float = 0

    @property
    def is_held(self) -> bool:
        return self._term is not None

    @property
    def awaits_client(self) -> bool:
        return self._term is not None and self._term.core.awaits_client

    def tell(self, event: Event) -> None:
        """Keeps an event for the next step that this process takes."""
        self._told.append(event)

    def attend(self, stays: bool = False) -> bool:
        """Does one step, unless another has the role, and returns whether it has committed anything.

        With `stays`, it tells the others to leave the role to this job. Raises `OSError` if it cannot write.
        """
        try:
            if self._term and not self._term.is_current():
                self.leave()
                self._followed.read()
            if self._term is None:
                if not self._is_free():
                    return False
                self._term = self._begin(self._job if stays else 0)
            if stays:
                self._pulse()
            has_committed, self._told = self._term.step(self._told), []
            return has_committed
        except Superseded:
            self.leave()
            return False
        except BaseException:
            self.leave()
            raise

    def leave(self) -> None:
        """Forgets what it has derived. Nothing is lost with that."""
        if self._term:
            self._losses += self._term.job != 0
            self._term.journal.release()
            self._term = None

    def _is_free(self) -> bool:
        state = self._followed.state
        if state.ended is not None or state.pools is None or self._followed.reader.missing:
            return False
        if (role := state.role) is None or role.job in (0, self._job):
            return not liveness.is_being_prepared(self._host, state)
        owner, now = state.jobs[role.job - 1], self._host.monotonic()
        if owner.ended is not None:
            return True
        if now < self._next_look:
            return False
        self._next_look = now + _LOOK_SECONDS
        signs = JobSigns(self._session, owner)
        if GONE in signs.names or signs.files.has_exited(signs.names):
            return True
        seen = self._followed.reader.position, sorted(name for name in signs.names if name.startswith(_PULSE))
        if seen != self._seen:
            self._seen, self._seen_at = seen, now
        # Each loss doubles the patience, so that on a slow file system the role comes to rest.
        patience: float = (_SILENCE_SECONDS + len(state.tasks) / _TASKS_PER_SECOND) * 2 ** min(
            self._losses, 4
        )
        return now > self._seen_at + patience + self._job % 4

    def _begin(self, job: int) -> "_Term":
        """Takes the role on a copy of the state, which a commit that fails would spoil. Raises `Superseded`."""
        role = self._followed.state.role
        with collector_paused():
            journal = self._followed.copy()
            journal.summarizes_commits = False
            journal.read_all()
        state = journal.state

        def decide() -> list[records.Record]:
            if state.role != role or state.ended is not None or state.pools is None:
                raise Superseded
            is_recorded = (role.job, role.preparer) == (job, None) if role else not job
            return [] if is_recorded else [records.CoordinatorMoved(self._host.time(), job)]

        if job:  # Before the core is built, which can take long.
            journal.commit(decide)
            return _Term(journal, job, [])
        # With the first step. Until that has requested jobs, a session without its preparer would seem abandoned.
        return _Term(journal, job, decide())

    def _pulse(self) -> None:
        """Shows that the coordinator is at work, by a name: unlike a file's content, a listing is never old."""
        if (now := self._host.monotonic()) < self._next_pulse:
            return
        self._next_pulse, disk = now + _PULSE_SECONDS, self._host.disk
        directory = self._session.job_files(self._followed.state.jobs[self._job - 1].directory).directory
        self._pulses += 1
        with contextlib.suppress(OSError):
            disk.close(disk.create(directory / f"{_PULSE}{self._pulses}"))
            disk.remove(directory / f"{_PULSE}{self._pulses - 1}")


class _Term:
    """Holds the core and its sources, for as long as nobody else commits."""

    def __init__(self, journal: SessionJournal, job: int, opening: list[records.Record]) -> None:
        """The `opening` records are committed with those of the first step."""
        self.journal, self.job, self._session = journal, job, journal.session
        self._opening = opening
        for record in opening:
            journal.state.apply(record)
        config, state = self._session.config(), journal.state
        policy = Policy(
            config.on_failure,
            config.idle_seconds,
            keeps_open=config.keeps_open,
            max_failures=config.max_failures,
        )
        with collector_paused():
            self.core = CoordinatorCore(state, policy, str(self._session.directory))
        self._inbox = Inbox(self._session, state.answered, config.ends_with_client)
        self._reports: dict[int, JobReports] = {}
        self._removed: dict[str, int] = {}

    def is_current(self) -> bool:
        return not (self.journal.read() or self.journal.reader.missing)

    def step(self, told: list[Event]) -> bool:
        """Gives the core what is new, and commits what it decides. Raises `Superseded` or `OSError`."""
        session, state = self._session, self.journal.state
        self._reports = {
            job.number: self._reports.get(job.number) or JobReports(session, job) for job in state.live_jobs
        }
        news: list[Event] = [report for each in self._reports.values() if (report := each.read())]
        news += (*told, *self._inbox.news())
        # Jobs and clients may have acted on what a successor has committed, and that would not fit this state.
        if news and not self.is_current():
            raise Superseded
        decided, self._opening = [*self._opening, *self.core.step(session.host.time(), news)], []
        if not decided:
            return False
        for record in decided:
            if isinstance(record, records.JobRequested):  # Before any host can have missed it.
                session.host.disk.make_directory(session.directory / record.directory)
        self.journal.commit_applied(decided)
        if state.answered != self._removed:
            self._removed = dict(state.answered)
            requests.remove_answered(session, self._removed)
        return True
