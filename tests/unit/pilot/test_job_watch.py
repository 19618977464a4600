"""What the pilot says when its time is up."""

import asyncio
import signal
from types import SimpleNamespace

import pytest

from ensemble.batch.base import OwnJob, Preemption
from ensemble.model.job import JobRequest
from ensemble.pilot.core import events
from ensemble.pilot.job_watch import JobWatch
from ensemble.session.host import THIS_HOST


@pytest.fixture(autouse=True)
def _own_handler():
    before = signal.getsignal(signal.SIGCONT)
    yield
    signal.signal(signal.SIGCONT, before)


def test_a_local_run_is_not_told_to_ask_for_nodes():
    async def cause_of_the_stop():
        posted, now = asyncio.Queue(), THIS_HOST.time()

        def post(*news):
            for each in news:
                posted.put_nowait(each)

        watch = JobWatch(THIS_HOST, JobRequest("local", "run", 1), now, now, post, pytest.fail)
        running = asyncio.create_task(watch.run())
        while not isinstance(event := await posted.get(), events.StopRequested):
            pass
        running.cancel()
        return event.cause

    cause = asyncio.run(cause_of_the_stop())
    assert cause.kind == "walltime" and "raise `walltime`" in cause.message and "node" not in cause.message


@pytest.mark.parametrize(
    ("has_grace", "preemption", "deadline", "stop_seconds"),
    [
        (True, Preemption(signals_all=True, kill_seconds=30), 1000, 27),
        (True, Preemption(signals_all=True, kill_seconds=2), 999, 0),
        (False, Preemption(signals_all=False, kill_seconds=30), 1022, 5),
        (False, Preemption(signals_all=True, kill_seconds=30), None, None),
        (True, None, None, None),
    ],
)
def test_how_long_a_preempted_job_goes_on(has_grace, preemption, deadline, stop_seconds):
    slurm = SimpleNamespace(own_job=lambda now: OwnJob(1000, ending="preempted", has_grace=has_grace))
    host = SimpleNamespace(systems={"slurm": slurm}, time=lambda: 900)
    posted, told = [], []

    async def ask():
        watch = JobWatch(
            host,
            JobRequest("slurm", "run", 1),
            5060,
            5000,
            lambda *news: posted.extend(news),
            pytest.fail,
            preemption,
        )
        watch.on_preempted, answered = told.append, asyncio.Event()
        running = asyncio.create_task(watch.run())
        watch.after_answer(answered.set)
        await answered.wait()
        running.cancel()

    asyncio.run(ask())
    if deadline is None:
        assert [(type(each), each.cause.kind) for each in posted] == [(events.StopRequested, "preempted")]
    else:
        assert list(map(type, posted)) == [events.DeadlineMoved, events.Preempted]
        assert (posted[0].deadline, told) == (deadline, [stop_seconds])
