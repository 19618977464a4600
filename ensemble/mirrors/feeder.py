"""Runs the process that feeds one mirror from one journal.

It is a process, so that neither a library that hangs, nor its log, nor its threads reach the client.
Its settings come on stdin, where no process list shows the URL. A further line there, or the end of the
input, tells it to finish. Its reports go to stdout.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from ensemble.exceptions import Refused
from ensemble.journal.disk import DISK
from ensemble.journal.reader import JournalReader, Rewound
from ensemble.mirrors.address import KINDS, Address, parse
from ensemble.mirrors.documents import Documents
from ensemble.mirrors.timeline import Change, Timeline
from ensemble.session.directory import Session

_T = TypeVar("_T")
_POLL_SECONDS = 0.2
_LONGEST_PAUSE = 15
_ORPHAN_SECONDS = 5


class FeedSettings(msgspec.Struct):
    kind: str
    url: str
    session: str
    from_start: bool


class Report(msgspec.Struct):
    problem: str = ""
    """Why the last try failed. Empty after one that worked."""
    complete: bool = False
    """Whether it was told to finish, and the server has everything."""


class _Cursor(msgspec.Struct):
    """Records how far the server has got, in changes counted from the start of the journal."""

    confirmed: int = 0
    sent: int = 0
    """It is saved before the sending: a server may keep what it had no time to confirm."""
    last_sent: str = ""
    """The id of the last change sent. If the journal disagrees, it has been truncated since."""


class _JournalTruncated(Exception):
    """The journal no longer has all that was sent."""


class _GaveUp(Exception):
    pass


class Feeder:
    """Follows a journal and sends its changes to one server, each at least once.

    A cursor in the session's directory lets the next feeder go on where this one has stopped. If the journal
    has been truncated, the session is sent again from its start.
    """

    def __init__(self, address: Address, session: Session, finish: threading.Event) -> None:
        self._address, self._session, self._finish = address, session, finish
        self._file = session.directory / "mirrors" / f"{address.key}.json"
        self._documents = Documents(session)
        self._sink = address.kind.sink()(address.url, self._documents)

    def run(self, from_start: bool) -> None:
        _report(Report())  # On a busy login node, loading the library takes a while.
        cursor = _Cursor() if from_start else self._load()
        with contextlib.closing(self._sink), contextlib.suppress(_GaveUp):
            while True:
                try:
                    self._feed(cursor)
                    _report(Report(complete=True))
                    return
                except _JournalTruncated:
                    cursor = _Cursor()

    def _feed(self, cursor: _Cursor) -> None:
        """Sends the changes after `cursor` in batches, until the feeder is told to finish."""
        if not cursor.confirmed:
            self._save(cursor)
            self._retry(self._sink.begin)
        session = self._documents.session_id
        number = unsent = 0
        last: Change | None = None
        for change in self._changes():
            if change:
                number, last = number + 1, change
                if number == cursor.sent and change.id(session) != cursor.last_sent:
                    raise _JournalTruncated
                if number > cursor.confirmed:
                    self._documents.note(change)
                    self._sink.add(change)
                    unsent += 1
            elif number < cursor.sent:
                raise _JournalTruncated
            if last and unsent and (change is None or unsent == self._sink.batch):
                if number > cursor.sent:
                    cursor.sent, cursor.last_sent = number, last.id(session)
                    self._save(cursor)
                while not self._retry(self._sink.send):
                    pass
                cursor.confirmed, unsent = number, 0
                self._save(cursor)

    def _changes(self) -> Iterator[Change | None]:
        """Yields the journal's changes from its start, and None wherever the journal ends for now."""
        reader = JournalReader(self._session.directory)
        reader.may_link = True
        timeline = self._documents.timeline = Timeline()
        while True:
            is_last = self._finish.is_set()
            try:
                for batch in reader.batches():
                    for number, record in batch.numbered():
                        yield from timeline.apply(record, number)
            except Rewound:
                raise _JournalTruncated from None
            except LookupError:
                JournalReader(self._session.directory).replay()  # It refuses with the place and the remedy.
                raise
            if not reader.missing:
                yield None
            if is_last:
                return
            self._sink.idle()
            self._finish.wait(_POLL_SECONDS)

    def _retry(self, call: Callable[[], _T]) -> _T:
        """Repeats `call` with growing pauses until it works, and reports how each try went."""
        # Two tries are left at the end: the first may only find out that an old connection is dead.
        pause, tries_left = _POLL_SECONDS, 2
        while True:
            if self._finish.is_set():
                tries_left -= 1
            try:
                result = call()
            except Exception as error:
                _report(Report(self._address.explain(error, self._sink.describe_error(error))))
                if not tries_left:
                    raise _GaveUp from None
                pause = min(1.25 * pause, _LONGEST_PAUSE)
                self._finish.wait(pause)
            else:
                _report(Report())
                return result

    def _load(self) -> _Cursor:
        try:
            return msgspec.json.decode(self._file.read_bytes(), type=_Cursor)
        except (OSError, ValueError, msgspec.DecodeError):
            return _Cursor()

    def _save(self, cursor: _Cursor) -> None:
        with contextlib.suppress(OSError):  # Without it, the next feeder only sends more than it had to.
            self._file.parent.mkdir(exist_ok=True)
            DISK.write_whole(self._file, msgspec.json.encode(cursor))


def _report(report: Report) -> None:
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), msgspec.json.encode(report) + b"\n")


def _listen(finish: threading.Event) -> None:
    """Sets `finish` at a further line on stdin. At the end of stdin it also ends the process, a little later."""
    while sys.stdin.buffer.readline():
        finish.set()
    # The client is gone, so nobody else would end a feeder that hangs.
    finish.set()
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


def main() -> None:
    settings = msgspec.json.decode(sys.stdin.buffer.readline(), type=FeedSettings)
    address, finish = parse(KINDS[settings.kind], settings.url), threading.Event()
    threading.Thread(target=_listen, args=(finish,), daemon=True).start()
    _report(Report())
    try:
        Feeder(address, Session(Path(settings.session)), finish).run(settings.from_start)
    except Refused as error:
        _report(Report(str(error).rstrip(".")))
    except Exception as error:
        _report(Report(address.explain(error, f"{type(error).__name__}: {error}")))
    os._exit(0)  # The listener holds the lock of stdin, on which an orderly exit would abort.
