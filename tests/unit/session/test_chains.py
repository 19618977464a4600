"""A session without pools at a site that limits jobs, and the successors that it queues ahead."""

import re
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from ensemble.batch.base import BatchError, BatchSystem, JobRefused, JobStatus
from ensemble.client.job import chains
from ensemble.client.job.target import resolve
from ensemble.client.session_client import SessionClient
from ensemble.client.yaml_request import request_from_yaml
from ensemble.exceptions import Refused
from ensemble.model.job import JobHandle, JobRequest
from ensemble.pilot import succession
from ensemble.session import lifecycle, submission, successors
from ensemble.session.directory import Session
from ensemble.session.host import Host
from ensemble.session.ownership import SessionJournal
from ensemble.views.observer import Observer
from tests.support import product
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import bag, task
from tests.support.simulator.workers import Fate

REQUEST = JobRequest("slurm", "played", 2, 5)


class Site(Host, BatchSystem):
    """Is a host whose Slurm has job 1 running, and whose clock moves only in its pauses."""

    def __init__(self):
        self.systems = {**Host.systems, "slurm": self}
        self.phases, self.requests, self.canceled = {"1": "running"}, {}, []
        self.limit, self.tries, self.seconds, self.confirms = 99, 0, 0, True

    def submit(self, request, script, log):
        self.tries += 1
        if len(self.live()) >= self.limit:
            raise JobRefused("QOSMaxSubmitJobPerUserLimit", is_at_limit=True)
        job = str(len(self.phases) + 1)
        self.phases[job], self.requests[job] = "queued", request
        if not self.confirms:
            raise Refused("Socket timed out")
        return JobHandle("slurm", job, request.nodes)

    def status(self, job):
        return JobStatus(self.phases[job.id])

    def find(self, request):
        return next(
            (JobHandle("slurm", j) for j in self.live()[1:] if self.requests[j].mark == request.mark), None
        )

    def cancel(self, job):
        if self.canceled is None:
            raise BatchError("Socket timed out")
        self.canceled.append(job.id)
        self.phases[job.id] = "ended"

    def monotonic(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds

    def live(self):
        return [job for job, phase in self.phases.items() if phase != "ended"]


class Chain:
    """Is a session whose first job runs."""

    def __init__(self, max_allocations=4, **request):
        self.site, handle = Site(), JobHandle("slurm", "1", 2)
        self.played = Simulation(
            bag(task("t")), lambda _: Fate(seconds=1000), handle=handle, max_allocations=max_allocations,
            job=replace(REQUEST, **request),
        ).start()  # fmt: skip
        self.session = Session(self.played.session.directory, self.site)

    def journal(self):
        journal = SessionJournal(self.session)
        journal.read_all()
        return journal

    def queue(self):
        """Returns the successors that are queued then, and the warnings."""
        journal = self.journal()
        notices = submission.queue_successors(journal, self.session.config(), journal.state.job.handle)
        return successors.usable(self.session, journal.state), [notice.message for notice in notices]


def test_a_refusal_for_the_limit_uses_no_allocation_and_a_client_tries_again_after_pauses():
    chain = Chain(max_allocations=2)
    chain.played.stop()
    site, journal = chain.site, chain.journal()
    site.limit = 1
    lifecycle.submit_next_job(journal, journal.state.job)
    assert (journal.state.continues, journal.state.allocations, len(journal.state.jobs)) == (True, 1, 1)

    site.phases |= {"1": "ended", "another": "running"}
    cause = Observer(chain.session).state.cause
    assert cause.kind == "walltime" and "limit on jobs" in cause.message and "resume" in cause.message

    client = SessionClient.open(chain.session)
    for _ in range(720):
        client.attend()
        site.sleep(5)
    assert client.waits_for_room and 30 < site.tries < 40
    site.phases["another"] = "ended"
    site.sleep(120)
    client.attend()
    assert (client.job.number, client.job.id, client.state.allocations) == (2, "3", 2)
    assert len(client.state.notices) == 1


@pytest.mark.parametrize(
    ("settings", "queued"),
    [
        ({}, 1),
        ({"max_allocations": 1}, 0),
        ({"max_submitted": 1}, 0),
        ({"submit_from_jobs": False}, 3),
        ({"submit_from_jobs": False, "max_submitted": 3}, 2),
        ({"submit_from_jobs": False, "max_allocations": 500}, 10),
    ],
)
def test_as_many_are_queued_as_the_site_and_max_allocations_allow_each_behind_the_last(settings, queued):
    chain = Chain(**settings)
    assert len(chain.queue()[0]) == chain.site.tries == queued
    assert [request.after for request in chain.site.requests.values()] == [str(n + 1) for n in range(queued)]


def test_a_limit_that_was_not_known_gives_a_warning():
    chain = Chain(submit_from_jobs=False)
    chain.site.limit = 2
    queued, (warning,) = chain.queue()
    assert len(queued) == 1 and warning.startswith("Only 1 job could be queued ahead (you have as many")


def test_cancel_finds_a_successor_by_its_mark_and_a_copy_of_the_session_leaves_it_alone():
    chain = Chain()
    chain.site.confirms = False
    chain.queue()
    state = chain.played.stop("canceled").state
    state.job.session = str(chain.session.directory)
    copy = shutil.copytree(chain.session.directory, chain.session.directory.with_name("copy"))
    successors.cancel_needless(Session(copy, chain.site), state)
    assert chain.site.canceled == []
    successors.cancel_needless(chain.session, state)
    assert chain.site.canceled == ["2"]


def test_successors_are_canceled_from_the_last_and_again_if_that_has_failed():
    chain = Chain(submit_from_jobs=False)
    chain.queue()
    state, chain.site.canceled = chain.played.stop("canceled").state, None
    successors.cancel_needless(chain.session, state)
    chain.site.canceled = []
    successors.cancel_needless(chain.session, state)
    assert chain.site.canceled == ["4", "3", "2"]


def test_a_successor_of_the_right_size_keeps_its_place_in_the_queue():
    chain = Chain()
    chain.queue()
    chain.played.stop()
    journal = chain.journal()
    lifecycle.submit_next_job(journal, journal.state.job)
    assert (journal.state.job.id, chain.site.tries, chain.site.canceled) == ("2", 1, [])


@pytest.mark.parametrize("way", ["ended", "resumed"])
def test_a_successor_runs_nothing_once_the_session_has_gone_another_way(way):
    chain = Chain()
    (successor,), _ = chain.queue()
    chain.played.stop("canceled")
    if way == "resumed":
        chain.played.resume()
    chain.site.phases["1"] = "ended"
    assert succession.take_over(chain.journal(), successor) == 0
    assert chain.site.seconds == 0 and chain.journal().state.applied == chain.played.state.applied


def test_a_successor_that_starts_beside_a_live_job_runs_nothing_and_cancels_those_behind_it():
    chain = Chain(submit_from_jobs=False)
    queued, _ = chain.queue()
    chain.site.phases |= {"2": "ended", "3": "running"}
    assert succession.take_over(chain.journal(), queued[1]) == 0
    assert chain.site.live() == ["1"] and chain.journal().state.applied == chain.played.state.applied


def test_a_dead_job_ends_the_session_only_when_its_successor_is_gone_too():
    chain = Chain()
    chain.queue()
    chain.site.phases["1"] = "ended"
    assert Observer(chain.session).state.ended is None
    chain.site.phases["2"] = "ended"
    assert Observer(chain.session).state.state == "FAILED"


def test_a_command_that_brings_work_finds_the_successor_of_a_dead_job_as_the_queued_job():
    chain = Chain()
    chain.queue()
    chain.site.phases["1"] = "ended"
    client = SessionClient.open(chain.session)
    client.close_if_abandoned()
    assert [(job.id, job.state) for job in client.state.jobs] == [("1", "FAILED"), ("2", "QUEUED")]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_submitted": 1, "queue": "debug"}, "The queue debug of played.machine takes one job of yours"),
        (
            {"submit_from_jobs": False, "max_submitted": 2},
            "1 more job of .* Those after that are submitted only",
        ),
    ],
)
def test_what_will_need_a_client_is_said_before_the_first_job(settings, words):
    (warning,) = chains.warnings(Chain(**settings).session.config(), 4)
    assert re.search(words, warning)


def test_a_queue_that_forbids_chains_gets_one_job_and_a_warning():
    resource = {"resource": "ornl.frontier", "project": "ABC123", "queue": "debug", "walltime": 5}
    file = product.write({"resource": resource, "max_allocations": 3, "tasks": [{"command": "true"}]})
    planned = resolve(request_from_yaml(Path(file)), here=False)
    assert planned.config.max_allocations == 1
    assert any("debug of ornl.frontier forbids chains" in warning for warning in planned.warnings)
