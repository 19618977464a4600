"""Keeps the journal for a pilot: takes the session over, commits in the background, and outlasts a full disk."""

import contextlib
import logging
from collections.abc import Sequence

from ensemble.collector import collector_paused
from ensemble.exceptions import Refused
from ensemble.journal import records
from ensemble.journal.records import AnyRecord
from ensemble.journal.writer import Superseded
from ensemble.model.cause import Cause
from ensemble.pilot import causes
from ensemble.pilot.summary_process import SummaryProcess
from ensemble.session import liveness, requests
from ensemble.session.directory import ALIVE_SECONDS
from ensemble.session.ownership import SessionJournal
from ensemble.worker import files

COMMIT_SECONDS = 0.25
"""How long records stay uncommitted when nobody waits for them."""
_RESERVE_BYTES = 2**17
_log = logging.getLogger(__name__)


def await_submission(journal: SessionJournal, number: int) -> None:
    """Waits until the journal has the id of this pilot's job. Without it, nobody could tell that the pilot is alive."""
    session, state = journal.session, journal.state
    pause = 0.005
    with collector_paused():
        journal.read_all()
    while (job := state.job) and job.number == number and job.handle is None and job.ended is None:
        has_died = pause > COMMIT_SECONDS and liveness.of_job(session, job).has_ended
        session.host.sleep(pause := min(1.5 * pause, 5))
        journal.read_all()
        if has_died and job.handle is None:
            raise Refused("the client ended before it had noted this job; `ensemble resume` starts another")


class JournalKeeper:
    """Appends a pilot's records as they come, and commits them when it is told to.

    `append` and `finish` belong to the pilot's loop. `commit` may run in another thread, since a sync can be slow.
    """

    def __init__(self, journal: SessionJournal, started: records.PilotStarted) -> None:
        """Commits the record that starts the job, and with it takes the session over."""
        self.problem: Cause | None = None
        """Why the run has to stop. Records are kept until they can be written."""
        self.has_ended = False
        self._journal, self._session = journal, journal.session
        state = journal.state

        def decide() -> list[records.Record]:
            job = state.job
            if job and job.number == started.job and job.started is None and job.ended is None:
                return [started]
            # The batch system may have started the job a second time, or after the client had given it up.
            raise Refused("this session has been run, or closed, already")

        journal.commit(decide)
        assert journal.writer is not None, "it has just committed"
        self._writer = journal.writer
        self._files = self._session.job_files(state.jobs[-1].directory)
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
        self._reserve = self._session.directory / ".reserve"
        with contextlib.suppress(OSError):
            self._session.host.disk.reserve(self._reserve, _RESERVE_BYTES)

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
        try:
            self._writer.append(batch)
        except OSError as error:
            self._fail(error)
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
            # A client may commit as soon as it sees the job's end. If NFS repeats the rename that has committed
            # that end, it fails as it would for a pilot that has been taken for dead.
            if not (self.has_ended and self._journal.goes_on_from(self._writer.position)):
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
        self._summary_process.start_if_due()
        if answered != self._removed:
            requests.remove_answered(self._session, answered)
            self._removed = answered
        if host.monotonic() >= self._next_sign_of_life and not self.has_ended:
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
        self._journal.skip_own_records()

    def _fail(self, error: OSError) -> None:
        if self.problem is None and error.errno in files.FULL:
            self.problem = causes.no_room(self._session.directory, str(error.strerror))
        elif self.problem is None:
            message = f"cannot write to the journal in {self._session.directory}: {error.strerror}"
            self.problem = Cause("pilot", f"{message}. Once that is mended, resume the session")
