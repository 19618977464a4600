"""Keeps one process's copy of a session's state, and is the one way to add to it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ensemble import terminal
from ensemble.exceptions import Refused
from ensemble.journal.copying import copy_of
from ensemble.journal.reader import JournalReader
from ensemble.journal.records import ProvenanceNoted, Record
from ensemble.journal.segments import Extent, Position
from ensemble.journal.state import SessionState
from ensemble.journal.writer import JournalWriter, Superseded
from ensemble.session import migration
from ensemble.session.directory import Session
from ensemble.summary import FEWEST_TASKS

LAG_SECONDS = 150
"""How long committed bytes may stay out of sight before they count as lost. NFS caches for up to a minute."""

_RETRY_SECONDS = 0.05

Decision = Callable[[], Sequence[Record]]


class SessionJournal:
    """Follows a session's journal, and commits to it.

    No lock is held, so none can be left behind. A commit succeeds only if nobody has committed since this process
    last read, and makes this process the owner. The owner before it finds that out at its own next commit.

    Without pools, nobody may commit while a pilot runs, but that pilot: every decision has to check that in `state`.
    """

    def __init__(
        self,
        session: Session,
        state: SessionState | None = None,
        read_only: bool = False,
    ) -> None:
        """Starts at the journal's beginning, with an empty `state`."""
        self.session, self.state = session, state or SessionState()
        self.reader = JournalReader(session.directory, disk=session.host.disk)
        self.reader.may_link = not read_only
        self.writer: JournalWriter | None = None
        """Set while this process has reason to think that it owns the session."""
        self.listeners: list[Callable[[Record], None]] = []
        """Each is given every record, once that has been applied."""
        self.provenance: list[ProvenanceNoted] | None = None
        """If it is set, those records are added to it, since the state does not keep them."""
        self.latest = 0.0
        """The time of the last record."""
        self.summarizes_commits = True
        """Whether `commit` goes on to `update_summary`, which can take seconds."""
        self._records = 0
        """How many records lie before the reader's position."""
        self._missing_since: tuple[tuple[Position, Path], float] | None = None

    def read(self) -> bool:
        """Applies the records that have been committed since the last call, and returns whether there were any."""
        found = False
        for batch in self.reader.batches():
            self._records += len(batch.records)
            for record in batch.records:
                self.reader.apply(record, batch, self.state)
                self._note(record)
                found = True
        if self.reader.missing:
            now = self.session.host.monotonic()
            # With the file, since one new segment after another can keep a reader at one position.
            gap = self.reader.position, self.reader.missing
            if self._missing_since is None or self._missing_since[0] != gap:
                self._missing_since = gap, now
            elif now > self._missing_since[1] + LAG_SECONDS:
                raise self.reader.cut_short()
        else:
            self._missing_since = None
        return found

    def read_all(self) -> None:
        """Reads, and waits for committed records that this host cannot see yet."""
        pause = 0.01
        self.read()
        while self.reader.missing:
            if pause < 1 <= 1.5 * pause:
                terminal.say(f"Waiting for {self.reader.missing}, of which this host cannot see all yet.")
            pause = min(1.5 * pause, 1)
            self.session.host.sleep(pause)
            self.read()

    def handed_to(self, state: SessionState, listener: Callable[[Record], None]) -> "SessionJournal":
        """Returns a journal that goes on from here in another state, which the caller brings up to this point."""
        journal = SessionJournal(self.session, state)
        journal.reader, journal.listeners, journal.latest = self.reader, [listener], self.latest
        journal._records = self._records
        return journal

    def copy(self) -> "SessionJournal":
        """Returns a journal with a state of its own. It has read as far as this one where it can, or else nothing."""
        if self.reader.marker is None or not self._is_exact:
            return SessionJournal(self.session)
        journal = SessionJournal(self.session, copy_of(self.state))
        journal.reader.position, journal.reader.marker = self.reader.position, self.reader.marker
        journal.latest, journal._records = self.latest, self._records
        return journal

    def assume(self, records: Sequence[Record]) -> None:
        """Applies records that are not in the journal. After that, nothing more may be read or committed."""
        for record in records:
            self.state.apply(record)
            self._note(record)

    def create(self, records: Sequence[Record]) -> None:
        """Commits the first records of a new session."""
        self._commit(records, self.reader.position)
        self.assume(records)
        self.update_summary()

    def commit(self, decide: Decision) -> bool:
        """Commits the records that `decide` returns for the latest state, and returns whether there were any.

        If another process commits first, `decide` is asked again. Very rarely it then finds its own records applied.
        Raises `OSError` if the journal cannot be written.
        """
        while True:
            self.read_all()
            if not (records := decide()):
                return False
            if self.reader.is_format_1:
                self.take_over_from_the_dead()
                continue
            try:
                self._commit(records, self.reader.position)
            except Superseded:
                self.session.host.sleep(_RETRY_SECONDS)  # This host may not see the rival's marker yet.
                continue
            self.assume(records)
            if self.summarizes_commits:
                self.update_summary()
            return True

    def commit_applied(self, records: Sequence[Record]) -> None:
        """Commits records that the caller has applied to `state` itself, after a `read` that has missed nothing.

        Raises `Superseded` or `OSError`, and `state` is then of no further use.
        """
        self._commit(records, self.reader.position)
        self.latest = records[-1].time

    @property
    def can_summarize(self) -> bool:
        """Returns whether the session is large, and `state` is exactly what its journal adds up to."""
        return len(self.state.tasks) >= FEWEST_TASKS and self._is_exact

    @property
    def _is_exact(self) -> bool:
        # A resumed script's state can be behind the journal, and that of a concluded session ahead of it.
        return self.state.has_all_tasks and self.state.applied == self._records

    @contextlib.contextmanager
    def summarized_afterwards(self) -> Iterator[None]:
        """Makes the commits of a block share one update of the summary, at its end."""
        before, self.summarizes_commits = self.summarizes_commits, False
        try:
            yield
        finally:
            self.summarizes_commits = before
        if before:
            self.update_summary()

    def update_summary(self) -> None:
        """Brings the summary up to `state`, if it `can_summarize`."""
        if self.can_summarize:
            from ensemble.summary import store  # Most sessions are spared the import.

            with contextlib.suppress(*store.WRITE_ERRORS):  # Readers then only take longer.
                disk = self.session.host.disk
                store.update(self.session.directory, self.state, self.reader.position, self.latest, disk)

    def take_over_from_the_dead(self) -> None:
        """Commits what the owner that `state` shows, who has to be dead, had written but not committed.

        It migrates a format 1 journal. It does nothing if another has committed since the last read.
        """
        host, reader = self.session.host, self.reader
        end = reader.uncommitted()[1]
        if reader.is_format_1 and end != reader.position:
            host.sleep(_RETRY_SECONDS)  # Nothing says that those lines are from the same job.
        elif reader.is_format_1 or end != reader.position:
            if reader.is_format_1:
                migration.prepare(self.session)
            self.release()
            try:
                take_over(self.session, end, reader.marker)
            except Superseded:
                host.sleep(_RETRY_SECONDS)
        # Those records are applied only now, since a rival may have seen more of them, or fewer.
        self.read_all()

    def goes_on_from(self, end: Position) -> bool:
        """Returns whether another process has committed a segment that follows `end`, so that all before it counts."""
        host = self.session.host
        reader = JournalReader(self.session.directory, end, host.disk)
        deadline = host.monotonic() + LAG_SECONDS
        with contextlib.suppress(Refused):  # The journal goes on from an earlier place, or is gone.
            reader.read()
            while reader.missing and reader.position == end and host.monotonic() < deadline:
                host.sleep(_RETRY_SECONDS)
                reader.read()
        return reader.position.segment != end.segment

    def skip_own_records(self) -> None:
        """Moves past the records that were given to `writer` directly, which the caller has applied itself."""
        assert self.writer is not None, "it has written them"
        end = self.writer.committed
        self._records += end.records - self.reader.position.records
        self.reader.position = end
        self.reader.marker = Extent(end.segment, end.offset)

    def release(self) -> None:
        """Closes this process's segment. A later commit starts another."""
        if self.writer:
            self.writer.close()
            self.writer = None

    def _commit(self, records: Sequence[Record], after: Position) -> None:
        if self.writer is None or self.writer.position != after:
            self.release()
            self.writer = JournalWriter(
                self.session.directory, after, self.reader.marker, self.session.host.disk
            )
        try:
            self.writer.append(records)
            self.writer.commit()
        except BaseException:
            self.release()
            raise
        self.skip_own_records()

    def _note(self, record: Record) -> None:
        self.latest = record.time
        if type(record) is ProvenanceNoted and self.provenance is not None:
            self.provenance.append(record)
        for listener in self.listeners:
            listener(record)


def take_over(session: Session, end: Position, marker: Extent | None) -> str:
    """Commits an empty segment that goes on from `end`, and returns its name.

    Raises `Superseded` if another process has committed since `marker` was read.
    """
    with contextlib.closing(JournalWriter(session.directory, end, marker, session.host.disk)) as writer:
        writer.commit()
        return writer.position.segment
