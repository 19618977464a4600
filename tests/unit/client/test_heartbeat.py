"""The client's signs of life."""

from pathlib import Path

from ensemble.client import heartbeat
from ensemble.session.directory import Session
from tests.support.waiting import wait_for


def test_a_client_leaves_the_file_to_the_one_that_has_resumed_its_session(monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.01)
    taken, own = Session(Path("taken")), Session(Path("own"))
    taken.directory.mkdir()
    own.directory.mkdir()

    def beats():
        return int(own.client_heartbeat.read_text().partition(" ")[2] or 0)

    with heartbeat.ClientHeartbeat() as earlier, heartbeat.ClientHeartbeat() as undisturbed:
        earlier.start(taken)

        def is_left_alone():
            """Takes the file over, and again if a beat was under way at that moment."""
            taken.client_heartbeat.write_text("other:1:1 0\n")
            undisturbed.start(own)
            wait_for(lambda: beats() > 20, "twenty beats")
            return taken.client_heartbeat.read_text() == "other:1:1 0\n"

        assert any(is_left_alone() for _ in range(5))
    assert taken.client_heartbeat.read_text() == "other:1:1 0\n"
    assert own.client_heartbeat.read_text() == "gone\n"
