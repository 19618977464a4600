"""Keeps the journal for a pilot: takes the session over, commits in the background, and outlasts a full disk."""

import contextlib
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ensemble.collector import collector_paused
from ensemble.exceptions import Refused
from ensemble.journal import records
from ensemble.journal.records import AnyRecord
from ensemble.journal.segments import Position
from ensemble.journal.writer import JournalWriter, Superseded
from ensemble.model.cause import Cause
from ensemble.pilot import causes
from ensemble.pilot.summary_process import SummaryProcess
from ensemble.session import liveness, requests
from ensemble.session.directory import ALIVE_SECONDS
from ensemble.session.job_signs import REPORTING
from ensemble.session.ownership import SessionJournal
from ensemble.worker import files

if TYPE_CHECKING:
    from ensemble.pilot.link import Link

COMMIT_SECONDS = 0.25
"""How long records stay uncommitted when nobody waits for them."""
_RUN_ALREADY = "this session has been run, or closed, already"
_RESERVE_BYTES = 2**17
_log = logging.getLogger(__name__)


class HandOverFailed(Refused):
    """The pilot can write to neither journal any more, so it has to end as if it had died."""


def await_submission(journal: SessionJournal, number: int) -> None:
    """Waits until the journal has the id of this pilot's job. Without it, nobody could tell that the pilot is alive."""
    session, state = journal.session, journal.state
    pause = 0.0003  # A pilot that was started ahead is here while the client syncs that record.
    with collector_paused():
        journal.read_all()
    # With pools, the pilot reports the id itself.
    while (
        not state.pools
        and (job := state.job)
        and job.number == number
        and job.handle is None
        and job.ended is None
    ):
        has_died = pause > COMMIT_SECONDS and liveness.of_job(session, job).has_ended
        session.host.sleep(pause := min(1.5 * pause, 5))
        journal.read_all()
        if has_died and job.handle is None:
            raise Refused("the client ended before it had noted this job; `ensemble resume` starts another")


class JournalKeeper:
    """Appends a pilot's records as they come, and commits them when it is told to.

    Without pools they go into the session's journal. With pools they go into the job's own, and `link` is set.

    `append` and `finish` belong to the pilot's loop. `commit` may run in another thread, since a sync can be slow.
    """

    def __init__(self, journal: SessionJournal, started: records.PilotStarted) -> None:
        """Commits the record that starts the job. Without pools, that takes the session over."""
        self.problem: Cause | None = None
        """Why the run has to stop. Records are kept until they can be written."""
        self.has_ended = False
        self.state = state = journal.state
        """The state for the job's core."""
        self.link: Link | None = None
        self._end: records.JobEnded | None = None
        self._journal, self._session = journal, journal.session

        def decide() -> list[records.Record]:
            job = state.jobs[started.job - 1] if started.job <= len(state.jobs) else None
            if job and job.started is None and job.ended is None:
                return [] if state.pools else [started]
            # The batch system may have started the job a second time, or after the client had given it up.
            raise Refused(_RUN_ALREADY)

        is_owner = journal.commit(decide)
        job = state.jobs[started.job - 1]
        self._files = self._session.job_files(job.directory)
        if is_owner:
            assert journal.writer is not None, "it has just committed"
            self._writer = journal.writer
        else:
            host = self._session.host
            handle = job.handle or (host.this_process() if job.is_joined else host.enclosing_job())
            first: list[records.Record] = [
                records.JobSubmitted(started.time, handle or host.this_process()),
                started,
            ]
            self.state = self._begin_to_report(journal, started.job, first).own_state()
            for record in first:
                self.state.apply(record)
        config = self._session.config()
        self._awaited: tuple[type[AnyRecord], ...] = (records.RequestAnswered, records.CallbackDue)
        if config.ends_with_client:
            self._awaited += (records.TaskEnded,)
        elif config.adaptive:
            self._awaited += (records.PipelineEnded,)
        self._answered = dict(state.answered)
        self._removed: dict[str, int] = {}
        self._next_sign_of_life = 0.0
        self._summary_process = SummaryProcess(self._session, state)
        self._reserve = (self._files if self.link else self._session).directory / ".reserve"
        with contextlib.suppress(OSError):
            self._session.host.disk.reserve(self._reserve, _RESERVE_BYTES)

    def _begin_to_report(self, journal: SessionJournal, number: int, first: Sequence[AnyRecord]) -> "Link":
        """Starts the job's own journal, and follows the session's in `journal`."""
        from ensemble.pilot.link import Link  # Most pilots are spared the import.

        disk = self._session.host.disk
        self._writer = JournalWriter(self._files.directory, Position(), None, disk)
        self._writer.append(first)
        try:
            self._writer.commit()
        except Superseded:
            raise Refused(_RUN_ALREADY) from None
        disk.write_whole(self._files.directory / REPORTING, b"")
        self.link = Link(journal, number)
        return self.link

    def hand_over(self) -> "Link":
        """Commits, and leaves the session's journal to a coordinator. No `commit` may be under way."""
        self._summary_process.stop()
        try:
            if self.commit_records():
                self._writer.commit()  # It raises the error, unless that has passed.
            self._journal.skip_own_records()
            followed = self._journal.copy()
            followed.read_all()
            self._journal.release()
            return self._begin_to_report(followed, self.state.jobs[-1].number, [])
        except OSError as error:
            self._fail(error)
            assert self.problem is not None, "it has just been set"
            raise HandOverFailed(self.problem.message) from None

    @property
    def _is_leaving(self) -> bool:
        """Returns whether the last records may have freed the journal for others."""
        return self.has_ended or (self.link is None and self.state.pools is not None)

    @property
    def is_whole(self) -> bool:
        """Returns whether all that was appended has been committed."""
        return self._writer.committed == self._writer.position

    @property
    def is_due(self) -> bool:
        """Returns whether `commit` has anything to do."""
        return not self.is_whole or self._session.host.monotonic() >= self._next_sign_of_life

    def append(self, batch: Sequence[AnyRecord]) -> bool:
        """Writes one step's records, and returns whether a client waits for their commit."""
        if not batch:
            return False
        if self.link and isinstance(end := batch[-1], records.JobEnded):
            self._end, batch = end, batch[:-1]
        try:
            self._writer.append(batch)
        except OSError as error:
            self._fail(error)
        if self.link:
            self.has_ended = self._end is not None
            return True
        self._journal.latest = batch[-1].time
        kinds = set(map(type, batch))
        if records.RequestAnswered in kinds:
            # After the append, so that no file goes before its answer is safe.
            self._answered = dict(self._journal.state.answered)
        self.has_ended |= records.JobEnded in kinds
        return not kinds.isdisjoint(self._awaited)

    def commit_records(self) -> Cause | None:
        """Commits all that has been appended, from any thread. Returns why not, or raises `Superseded`."""
        try:
            self._writer.commit()
        except Superseded:
            # A client may commit as soon as it sees the job's end, or pools. If NFS repeats the rename that has
            # committed that, it fails as it would for a pilot that has been taken for dead.
            if not (self._is_leaving and self._journal.goes_on_from(self._writer.position)):
                raise
            self._writer.committed = self._writer.position
        except OSError as error:  # NFS and Lustre may report a quota only now.
            self._fail(error)
            return self.problem
        return None

    def commit(self) -> None:
        """Commits, removes the requests that are answered, and gives a sign of life. Raises `Superseded`."""
        host, answered = self._session.host, self._answered
        if self.commit_records():
            return
        if self.link is None:
            self._summary_process.start_if_due()
        if self.link is None and answered != self._removed:
            requests.remove_answered(self._session, answered)
            self._removed = answered
        if host.monotonic() >= self._next_sign_of_life and not self._is_leaving:
            self._next_sign_of_life = host.monotonic() + ALIVE_SECONDS
            with contextlib.suppress(OSError):
                self._writer.check_ownership()
                host.disk.write_whole(self._files.alive_file, b"%.3f\n" % host.time())

    def check_ownership(self) -> None:
        """Raises `Superseded` if the pilot has been taken for dead."""
        with contextlib.suppress(OSError):
            self._writer.check_ownership()

    def finish(self) -> None:
        """Frees the reserve, and commits what is left.

        The reserve is given up only now, when no task is left to take the room.
        """
        self._summary_process.stop()
        with contextlib.suppress(OSError):
            self._session.host.disk.remove(self._reserve)
        if self.problem:
            _log.error("%s", self.problem.message)  # The client shows this, if the rest does not fit.
        self.commit()
        if self.link is None:
            self._journal.skip_own_records()

    def report_end(self, fault: Cause | None) -> Cause | None:
        """Commits the end of a job with a `link`, once its workers are gone, and returns its cause.

        Another job may start its tasks at once then. After a `fault` of the pilot, only the batch system can tell.
        """
        end = self._end or records.JobClosing(self._session.host.time(), "own", fault)
        with contextlib.suppress(OSError):  # The commit tries again.
            self._writer.append([end])
        self.commit_records()
        return end.cause

    def _fail(self, error: OSError) -> None:
        if self.problem is None and error.errno in files.FULL:
            self.problem = causes.no_room(self._session.directory, str(error.strerror))
        elif self.problem is None:
            message = f"cannot write to the journal in {self._session.directory}: {error.strerror}"
            self.problem = Cause("pilot", f"{message}. Once that is fixed, resume the session")
