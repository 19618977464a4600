"""The races and deaths that the simulator has found in sessions with pools, each brought about on purpose."""

import contextlib
import errno
import threading
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from ensemble.batch.base import BatchSystem, JobStatus
from ensemble.client.further_tasks import FurtherTasks
from ensemble.client.session_client import AnotherClient, SessionClient
from ensemble.coordinator.core.decisions import CoordinatorCore
from ensemble.coordinator.core.policy import Policy
from ensemble.coordinator.role import Role
from ensemble.journal import records
from ensemble.journal.segments import Position
from ensemble.journal.writer import JournalWriter
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle
from ensemble.pilot.journal_keeper import HandOverFailed, JournalKeeper
from ensemble.session import lifecycle, requests
from ensemble.session.batch_duties import BatchDuties
from ensemble.session.directory import Session
from ensemble.session.host import Host
from ensemble.session.job_reports import JobReports
from ensemble.session.job_signs import REPORTING, Gone, JobSigns
from ensemble.session.job_statuses import JobStatuses
from ensemble.session.messages import Join, Request, Submit
from ensemble.session.ownership import SessionJournal
from launch_methods.layout import Layout, Slot
from tests.support.journals import UnsyncedDisk
from tests.support.pooled_records import PooledRecords
from tests.support.simulator.specs import bag, task

LOST = Cause("node_lost", "the node that ran the pilot was lost")


class Slurm(BatchSystem):
    """Has the jobs that are in `phases`, by id, and takes any other."""

    def __init__(self):
        self.phases, self.marks = {}, {}

    def submit(self, request, script, log):
        handle = self.marks[request.mark] = JobHandle("slurm", str(900 + len(self.marks)), request.nodes)
        self.phases[handle.id] = "queued"
        return handle

    def status(self, job):
        return JobStatus(self.phases.get(job.id, "ended"))

    def find(self, request):
        return self.marks.get(request.mark)

    def cancel(self, job):
        self.phases.pop(job.id, None)


class Files(UnsyncedDisk):
    """Calls `on_list[name]` once, before it lists a directory of that name."""

    def __init__(self):
        self.on_list = {}

    def names(self, directory):
        self.on_list.pop(directory.name, lambda: None)()
        return super().names(directory)


class Process(Host):
    """Is a process on a host of its own, whose sleep moves the session's clock."""

    def __init__(self, played, name, job=None):
        self._played, self._name, self._job = played, name, job
        self.disk, self.systems = Files(), {**Host.systems, "slurm": played.slurm}
        self.session = Session(played.session.directory, self)

    def time(self):
        return self._played.now

    monotonic = time

    def sleep(self, seconds):
        self._played.wait(seconds)

    def wait(self, stop, seconds):
        self.sleep(seconds)
        return stop.is_set()

    def process_id(self):
        return f"{self._name}:1:1"

    def enclosing_job(self):
        return self._job

    def journal(self):
        journal = SessionJournal(self.session)
        journal.read_all()
        return journal

    def client(self):
        return SessionClient.open(self.session)


@pytest.fixture
def played():
    played = PooledRecords(bag(task("t", pool="post")))
    played.slurm = Slurm()
    played.session.inbox.mkdir()
    return played


def report(played, job, *found, uncommitted=()):
    """Commits records to a job's own journal, as its pilot does, and returns how far that goes."""
    directory = played.session.directory / f"jobs/{job}"
    with contextlib.closing(JournalWriter(directory, Position(), None, UnsyncedDisk())) as writer:
        writer.append(found)
        writer.commit()
        writer.append(uncommitted)
    (directory / REPORTING).touch()
    return writer.committed


def start_of_the_task(played):
    return records.TaskStarted(played.now, played.uid("t"), Layout.from_nodes([("n0", (Slot((0,), ()),))]))


def test_a_coordinator_that_has_been_replaced_passes_over_what_follows_its_successor_s_orders(played):
    job, slow = played.start("post", "n0"), Process(played, "slow")

    def others_go_on():
        played.assign(job, "t")
        report(played, job, start_of_the_task(played))

    slow.disk.on_list[str(job)] = others_go_on
    role = Role(slow.journal())
    assert not role.attend()
    assert not role.is_held


def test_a_session_does_not_seem_abandoned_between_its_preparation_and_its_first_job(played):
    starter, seen = Process(played, "starter"), []
    played.add(records.CoordinatorMoved, preparer=starter.this_process())
    starter.disk.on_list["inbox"] = lambda: seen.append(played.observer().state.ended)
    assert Role(starter.journal()).attend()
    assert seen == [None]


def test_a_resume_is_refused_if_the_session_has_been_resumed_and_has_ended_again_without_a_job(played):
    played.add(records.SessionEnded, "FAILED", LOST)
    client = Process(played, "late").client()
    played.add(records.SessionResumed).add(records.CoordinatorMoved).add(records.SessionEnded, "FAILED", LOST)
    config = replace(client.monitor.config, pools=played.state.pools)
    with pytest.raises(AnotherClient):
        client.resume([records.SessionResumed(played.now)], config, lambda: None)


def test_a_cancel_does_not_wait_for_a_submitter_that_may_have_died_on_another_host(played):
    played.now = played.session.config_file.stat().st_mtime
    job = played.state.jobs[played.request("post") - 1]
    assert JobSigns(Process(played, "dead").session, job).claim()
    client = Process(played, "other").client()
    client.cancel("the user asked")
    assert client.state.state == "CANCELED"


@pytest.mark.parametrize(("job", "submits"), [(None, True), (JobHandle("slurm", "7"), False)])
def test_a_client_in_a_job_leaves_the_submission_to_others_where_jobs_cannot_submit(played, job, submits):
    pool = played.state.pools.named("post")
    settings = replace(pool.settings, job=replace(pool.settings.job, submit_from_jobs=False))
    played.add(records.PoolsDefined, replace(played.state.pools, pools=(replace(pool, settings=settings),)))
    Process(played, "client", job).client().pooled.settle()
    assert bool(played.slurm.marks) == submits


def test_the_duties_leave_a_job_alone_that_was_requested_without_pools(played):
    played.add(records.PoolsDefined).add(records.JobRequested, 1, "jobs/1", JobHandle("local", "dead:1:1"))
    (played.session.directory / "jobs/1").mkdir(parents=True)
    played.wait(1000)
    assert not BatchDuties(Process(played, "late").session, played.state).attend()


def test_no_job_joins_while_the_tasks_of_the_last_one_may_still_be_running(played):
    pools, joiner = played.state.pools, Process(played, "joiner")
    played.add(records.PoolsDefined).add(records.JobRequested, 1, "jobs/1")
    played.add(records.JobSubmitted, JobHandle("slurm", "101")).add(records.PilotStarted, "n0", None)
    played.add(records.JobEnded, LOST)
    join = Join(pools.pools[0].settings, joiner.this_process(), pools)
    requests.post(joiner.session, Request("a1", 1, join))
    journal = joiner.journal()
    lifecycle.answer_requests(journal)
    assert journal.state.pools is None
    lifecycle.answer_requests(journal, is_gone=lambda: True)
    assert journal.state.pools == pools


def test_a_job_that_was_unclaimed_at_the_last_look_is_not_given_up_once_it_has_an_id(played):
    job = played.request("post")
    client = Process(played.wait(10), "rival").client()
    client.monitor.poll()
    played.add(records.JobSubmitted, JobHandle("slurm", "101"), job=job).slurm.phases["101"] = "queued"
    lifecycle.close_dead_job(client.monitor, may_go_on=False)
    assert client.state.live_jobs


def test_a_job_keeps_the_nodes_for_a_task_that_it_holds_though_another_has_room_for_that():
    played = PooledRecords(bag(task("a"), task("b"), task("wide", ranks=8)))
    pool = replace(played.state.pools.named("post"), shrink=True)
    played.add(records.PoolsDefined, replace(played.state.pools, pools=(pool,)))
    first, second = played.start("post", "n0", "n1", "n2"), played.start("post", "n3", "n4", "n5")
    played.run(first, "a", "n0", [0]).run(second, "b", "n3", [0]).assign(second, "wide")
    CoordinatorCore(played.state, Policy(), "").step(played.now, [])
    assert played.state.jobs[second - 1].shrinks_to != 1


def test_a_dead_job_s_end_waits_for_its_last_records_on_a_host_that_cannot_see_its_journal_yet(played):
    job, reader = played.start("post", "n0"), Process(played, "successor")
    done = records.TaskEnded(played.now, played.uid("t"), "DONE")
    heard = report(played, job, start_of_the_task(played), uncommitted=[done])
    played.add(records.JobHeard, heard.segment, heard.offset, heard.checksum, played.now, job=job)
    reports = JobReports(reader.session, played.state.jobs[job - 1])
    reader.disk.read_uncached = Mock(side_effect=FileNotFoundError)
    assert reports.read(Gone(LOST)) is None
    del reader.disk.read_uncached
    found = reports.read(Gone(LOST))
    assert (found.records[0], found.end.cause) == (done, LOST)


def test_a_joined_job_whose_pilot_was_killed_is_gone_only_when_its_workers_have_ended_their_tasks(played):
    job = played.state.jobs[played.request("post") - 1]
    played.add(records.JobSubmitted, JobHandle("local", "n0:7:7", inside=JobHandle("slurm", "5")))
    played.slurm.phases["5"] = "running"
    (played.session.directory / job.directory / "exit").write_text("137")
    statuses = JobStatuses(Process(played, "n1").session, played.state)
    statuses.poll(job)
    assert statuses.of(job).has_ended
    assert not statuses.of(job).is_gone
    played.wait(7)
    statuses.poll(job)
    assert statuses.of(job).is_gone


def test_no_further_job_is_submitted_the_old_way_once_the_session_has_got_pools(played):
    played.end(played.start("post", "n0"), LOST)
    journal = Process(played, "client").journal()
    lifecycle.submit_next_job(journal, journal.state.job)
    assert len(journal.state.jobs) == 1


def test_a_submit_goes_to_the_coordinator_if_another_has_resumed_the_session_and_has_no_job_yet(played):
    played.add(records.SessionEnded, "FAILED", LOST)
    client = Process(played, "late").client()
    client.await_the_end = lambda stop: played.add(records.SessionResumed)
    client.close_if_abandoned = client.read
    added = FurtherTasks(client, Submit((task("more"),)), Mock(), threading.Event()).add()
    assert (added.new_job, client.state.submissions) == (None, 1)


def test_a_start_does_not_fail_for_a_refusal_that_a_pilot_has_met(played):
    client = Process(played, "starter").client()

    def a_pilot_is_refused():
        job = played.request("post")
        played.add(records.JobEnded, Cause("pilot", "sbatch: not found"), "other", job=job)
        client.read()

    client.pooled.settle = a_pilot_is_refused
    client.pooled.start()
    assert client.state.cancellation is None


def test_no_job_follows_one_whose_pilot_has_died_right_after_the_last_failure_that_is_allowed(played):
    played.add(records.PoolsDefined).add(records.JobRequested, 1, "jobs/1")
    played.add(records.JobSubmitted, JobHandle("slurm", "101")).add(records.PilotStarted, "n0", None)
    played.add(records.NodesReady, ("n0",))
    played.add(records.TaskEnded, played.uid("t"), "FAILED", AttemptEnd(cause=Cause("exit", "it has failed")))
    played.add(records.PipelineAdded, bag(task("left"))[0])
    monitor = Process(played, "client").client().monitor
    monitor.config = replace(monitor.config, max_allocations=3, max_failures=1)
    monitor.poll()
    lifecycle.close_dead_job(monitor, may_go_on=True)
    assert monitor.state.state == "FAILED"


def test_a_hand_over_counts_if_its_rename_is_repeated_after_the_joining_job_has_committed(played):
    pools, pilot = played.state.pools, Process(played, "n0")
    played.add(records.PoolsDefined).add(records.JobRequested, 1, "jobs/1")
    (played.session.directory / "jobs/1").mkdir(parents=True)
    keeper = JournalKeeper(pilot.journal(), records.PilotStarted(played.now, "n0", job=1))
    keeper.state.apply(defined := records.PoolsDefined(played.now, pools))
    keeper.append([defined])

    def repeated(old, new):
        del pilot.disk.rename
        old.rename(new)
        Process(played, "joiner").journal().commit(lambda: [records.Notice(played.now, "It has joined.")])
        raise FileNotFoundError(errno.ENOENT, "")

    pilot.disk.rename = repeated
    assert keeper.hand_over().journal.state.notices


def test_a_hand_over_on_a_full_disk_names_that_as_its_cause(played):
    pilot = Process(played, "n0")
    played.add(records.PoolsDefined).add(records.JobRequested, 1, "jobs/1")
    (played.session.directory / "jobs/1").mkdir(parents=True)
    keeper = JournalKeeper(pilot.journal(), records.PilotStarted(played.now, "n0", job=1))

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    pilot.disk.create = full
    with pytest.raises(HandOverFailed, match="No space left on device"):
        keeper.hand_over()


def test_a_submitter_cancels_its_job_if_that_is_recorded_with_its_id_and_as_given_up_at_once(played):
    job = played.request("post")
    duties = BatchDuties(Process(played, "slow").session, played.state)
    duties.attend()
    [handle] = played.slurm.marks.values()
    played.add(records.JobSubmitted, handle, job=job).add(records.JobEnded, LOST, job=job)
    duties.attend()
    assert not played.slurm.phases


@pytest.mark.parametrize("has_started", [False, True])
def test_a_job_that_was_given_up_without_an_id_ends_only_if_its_pilot_has_not_been_heard_of(
    played, has_started
):
    job, late = played.request("post"), Process(played, "late")
    JobSigns(Process(played, "dead").session, played.state.jobs[0]).claim()
    played.now = (played.session.directory / "jobs/1/claim").stat().st_mtime + 1000
    duties = BatchDuties(late.session, late.journal().state)
    if has_started:
        played.add(records.JobSubmitted, JobHandle("slurm", "101")).add(records.PilotStarted, "n0", job=job)
    assert duties.attend()
    assert (JobReports(late.session, played.state.jobs[0]).read() is None) == has_started
