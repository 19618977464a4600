"""When the pilot takes a script for gone."""

from pathlib import Path

from ensemble.coordinator.inbox import Inbox
from ensemble.journal.disk import Disk
from ensemble.pilot.core import events
from ensemble.session.directory import Session
from ensemble.session.host import Host


class SetClock(Host):
    now = 0

    def monotonic(self):
        return self.now


def watching():
    """Returns a host, and a function that gives the inbox's news after so many more seconds."""
    host = SetClock()
    session = Session(Path.cwd(), host)
    session.client_heartbeat.write_text("login:1:1 0\n")
    inbox = Inbox(session, {})

    def news_after(seconds):
        host.now += seconds
        return inbox.news()

    assert news_after(1) == []
    return host, news_after


def test_silence_counts_only_while_the_pilot_looks():
    _, news_after = watching()
    assert news_after(5000) == []
    assert [event for _ in range(600) for event in news_after(1)] == [events.ClientGone()]


def test_a_cached_farewell_of_the_script_before_is_not_believed():
    class Caching(Disk):
        def read(self, file, start=0, size=-1):
            return b"gone\n" if file.name == "client" else super().read(file, start, size)

    host, news_after = watching()
    host.disk = Caching()
    assert news_after(1) == []
    Path("client").write_text("gone\n")
    assert news_after(1) == [events.ClientGone()]
