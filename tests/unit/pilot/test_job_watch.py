"""What the pilot says when its time is up."""

import asyncio
import signal

import pytest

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
