"""The feeder, with a mirror that only takes notes."""

import shutil
import threading
from pathlib import Path

import pytest

from ensemble.journal.reader import JournalReader
from ensemble.journal.records import Notice, SessionEnded
from ensemble.journal.writer import JournalWriter
from ensemble.mirrors.address import KINDS, ServerKind, parse
from ensemble.mirrors.feeder import Feeder
from ensemble.mirrors.sink import Sink
from ensemble.session import store
from ensemble.session.directory import Session
from tests.support import product
from tests.support.waiting import wait_for

ADDRESS = parse(KINDS["rabbitmq"], "amqp://127.0.0.1")
WHOLE = ["QUEUED", "PENDING", "RUNNING", "WAITING", "RUNNING", "DONE", "DONE"]


@pytest.fixture
def session():
    product.run({"tasks": [{"command": "true"}]})
    return store.find("last")


@pytest.fixture
def notes(monkeypatch):
    class Notes(Sink):
        batch = 2
        taken = []  # noqa: RUF012
        room = 100

        def begin(self):
            self.taken.clear()

        def __init__(self, address, documents):
            self._added, self.documents = [], documents

        def add(self, change):
            self._added.append(change.what)

        def send(self):
            if len(self.taken) >= self.room:
                raise ConnectionError
            self.taken.extend(self._added)
            self._added.clear()
            return True

        def close(self):
            pass

    monkeypatch.setattr(ServerKind, "sink", lambda kind: Notes)
    return Notes


def feed_once(session):
    (finish := threading.Event()).set()
    Feeder(ADDRESS, session, finish).run(from_start=False)


def test_a_later_feeder_goes_on_after_the_last_confirmed_batch_or_starts_over_without_a_cursor(
    session, notes
):
    notes.room = 4
    feed_once(session)
    assert notes.taken == WHOLE[:4]
    notes.room, notes.taken[0] = 100, "kept"
    feed_once(session)
    assert notes.taken == ["kept", *WHOLE[1:]]

    next(Path(session.directory, "mirrors").iterdir()).write_bytes(b"\0\xff")
    feed_once(session)
    assert notes.taken == WHOLE


def test_a_journal_that_is_salvaged_and_outgrows_the_old_one_is_noticed_while_following(session, notes):
    finish = threading.Event()
    thread = threading.Thread(target=Feeder(ADDRESS, session, finish).run, args=(False,))
    thread.start()
    try:
        wait_for(lambda: notes.taken == WHOLE, "the whole session")
        batches = list((reader := JournalReader(session.directory)).batches())
        writer = JournalWriter(session.directory, batches[2].start, reader.marker)
        writer.append([Notice(1, "x" * 10_000), SessionEnded(2, "CANCELED")])
        writer.commit()
    finally:
        finish.set()
        thread.join()
    assert notes.taken == ["QUEUED", "PENDING", "CANCELED", "CANCELED"]


@pytest.mark.parametrize("name", ["format-1", "format-1-script"])
def test_a_format_1_session_gives_the_events_that_the_release_gave(name, notes, monkeypatch):
    stored, events = product.ROOT / "tests/stored" / name, []

    def add(sink, change):
        event = sink.documents.event(change)
        events.append(f"{event['id']} {event['revision']} {event['event']} {event.get('uid', '')}".rstrip())

    monkeypatch.setattr(notes, "add", add)
    feed_once(Session(shutil.copytree(stored / "session", Path("session").absolute())))
    assert events == (stored / "events.txt").read_text().splitlines()
