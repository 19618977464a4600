"""A session's life where files lag, the disk is full, or another client comes first."""

import errno
from itertools import count

import pytest

from ensemble.client import resume
from ensemble.client.session_client import SessionClient
from ensemble.exceptions import Refused
from ensemble.journal import records
from ensemble.journal.disk import Disk
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle
from ensemble.model.states import FAILED
from ensemble.session import lifecycle, requests, submission
from ensemble.session.directory import Session
from ensemble.session.host import Host
from ensemble.session.messages import Cancel, Request
from ensemble.session.ownership import SessionJournal
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import bag, task

DEAD = JobHandle("local", Host().process_id() + "0")
"""A process with another start time."""


def seen_through(disk, played):
    host = Host()
    host.disk = disk
    return Session(played.session.directory, host)


def test_the_settings_are_synced_before_they_get_their_name():
    calls = []

    class Noting(Disk):
        def sync(self, descriptor):
            calls.append("sync")

        def rename(self, old, new):
            calls.append(new.name)

    session = seen_through(Noting(), Simulation(bag(task("t"))))
    session.write_config(session.config())
    assert calls == ["sync", "session.json"]


def test_a_session_has_failed_if_its_client_died_before_it_had_committed_the_job_s_id():
    played = Simulation(bag(task("t"))).start().stop()
    played.record(records.SessionResumed(played.now))
    journal = SessionJournal(played.session)
    journal.commit(lambda: [records.JobRequested(played.now, 2, "jobs/2", DEAD)])
    journal.writer.append([records.JobSubmitted(played.now, DEAD)])
    assert played.observer().state.state == "FAILED"


def test_a_slow_submitter_hands_in_its_own_job_s_script_and_not_a_later_one():
    played, scripts = Simulation(bag(task("t"))), []

    class Slow:
        def submit(self, request, script, log):
            scripts.append(script)
            return JobHandle("slurm", str(len(scripts)))

    session, wanted = seen_through(Disk(), played), played.session.config().job
    session.host.systems = {wanted.system: Slow()}
    for number in (2, 3):
        submission.request(session, number)
        submission.start(session, number, wanted, "/")
    assert "jobs/2" in scripts[0].read_text() and "jobs/3" not in scripts[0].read_text()
    assert session.script.read_text() == scripts[1].read_text()


def test_a_resume_that_another_has_overtaken_is_refused():
    played = Simulation(bag(task("t"))).start().stop().resume()
    with pytest.raises(Refused, match="another client"):
        resume.trial_state(played.session, [records.SessionResumed(played.now)])


def test_a_resume_refuses_an_old_cancel_that_it_cannot_read_yet():
    class Hiding(Disk):
        def read(self, file, start=0, size=-1):
            if file.parent.name == "inbox":
                raise FileNotFoundError
            return super().read(file, start, size)

    def give_up():
        raise KeyboardInterrupt

    played = Simulation(bag(task("t"))).start().stop()
    requests.post(played.session, Request("abc", 1, Cancel("too late")))
    client = SessionClient.open(seen_through(Hiding(), played))
    with pytest.raises(KeyboardInterrupt):
        client.resume([records.SessionResumed(played.now)], played.session.config(), give_up)
    assert client.state.answered == {"abc": 1}


def test_a_run_ends_if_the_disk_fills_as_its_next_job_is_submitted():
    class Filling(Disk):
        is_full = False

        def write(self, descriptor, data, offset):
            if self.is_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            super().write(descriptor, data, offset)
            self.is_full = b"JobRequested" in data

    played = Simulation(bag(task("t")), handle=DEAD, max_allocations=2).start()
    played.record(records.JobEnded(played.now, Cause("walltime", "time is up")))
    client = SessionClient.open(seen_through(Filling(), played))
    client.attend()
    assert submission.own_request(client.journal) is None
    assert client.state.state == "FAILED" and "Free some space" in client.state.cause.message


def test_an_accepted_cancel_outlasts_an_error_of_the_pilot():
    played = Simulation(bag(task("canceled"), task("other"))).start()
    played.tell(Request("user", 1, Cancel("asked", (played.named("canceled").spec.uid,))))
    cause = Cause("pilot", "it met an error of its own")
    played.record(records.SessionEnded(played.now, FAILED, cause), records.JobEnded(played.now, cause))
    assert [each.state for each in played.resume().state.tasks.values()] == ["CANCELED", "PENDING"]


def test_a_cancel_of_tasks_that_the_session_s_cancel_overtakes_is_refused():
    waiting = [Request("a", 1, Cancel("one", ("t",))), Request("b", 1, Cancel("all"))]
    assert [bool(each.refusal) for each in lifecycle.with_session_canceled(waiting, 0)] == [True, False]


def test_one_hidden_segment_after_another_is_no_damage():
    class HidingTheLatest(Disk):
        def read(self, file, start=0, size=-1):
            if file == max(played.session.directory.glob("journal/*.jsonl")):
                raise FileNotFoundError
            return super().read(file, start, size)

    played = Simulation(bag(task("t")))
    session, clock = seen_through(HidingTheLatest(), played), count(0, 100)
    session.host.monotonic = lambda: next(clock)
    lagging = SessionJournal(session)
    for _ in range(3):
        SessionJournal(played.session).commit(lambda: [records.Notice(0, "from another writer")])
        assert not lagging.read()
    with pytest.raises(Refused, match="is missing"):
        lagging.read()
        lagging.read()
