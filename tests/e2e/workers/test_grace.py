"""A stopped task's processes get their time between TERM and KILL, although its first process has gone."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from ensemble.pilot.worker_connections import HEAD, WorkerConnections
from ensemble.pilot.worker_news import Success
from ensemble.worker import process_tags, process_tree, protocol
from tests.support import product
from tests.support.injected_failures import is_alive, pid_in
from tests.support.waiting import wait_for

WORKER = """
import sys
from ensemble.worker import protocol
protocol.GRACE_SECONDS = {grace}
from ensemble.worker import main, processes

spawn = processes.Processes._spawn
def spawn_as_told(self, task, now):
    self._last_starts[0] = now if {helper_stays} else now - 2
    spawn(self, task, now)
    assert task.helper_stays == {helper_stays}
processes.Processes._spawn = spawn_as_told
sys.exit(main.main(["contact.json", "head"]))
"""
# It saves only once the task's first process has been reaped, and takes a while. The daemon is done first.
SOLVER = """
trap 'trap "" TERM; while [ -e /proc/$2 ]; do sleep 0.02; done; sleep $3; echo saved >$1.saved; exit' TERM
echo $$ >$1
while :; do sleep 0.05; done
"""
SCRIPT = """
echo $$ >first
sh -c 'trap "" TERM; echo $$ >deaf; exec sleep 200' &
(setsid sh solver.sh daemon $$ 0.1 &)
sh solver.sh solver $$ 0.5
echo never
"""
JOB_TAG = process_tags.of_job(__file__, os.getpid())


def is_last(message):
    return isinstance(message, Success) or message["op"] in ("ended", "signaled")


def run(script, end, helper_stays=False, grace=600):
    """Has a real worker start the script, calls `end`, and returns when the worker reports the end or a signal."""

    async def scenario():
        news = asyncio.Queue()
        connections = WorkerConnections([], news.put_nowait, lambda _: None)
        await connections.open(Path("contact.json"), remote=False, tag=JOB_TAG)
        worker = product.start(sys.executable, "-c", WORKER.format(grace=grace, helper_stays=helper_stays))
        try:
            while not connections.has(HEAD):
                await asyncio.sleep(0.01)
            out, err, report = (str(Path(name).absolute()) for name in ("out", "err", "report"))
            order = protocol.Start(
                op="start", id=JOB_TAG + 1, uid="task", sandbox=os.getcwd(), private="", files={}, script="",
                temporary="", argv=["/bin/sh", "-c", script], stdout=out, stderr=err, report=report, attempt=1,
                launcher=False, rank_failed="", ignores_term=False,
            )  # fmt: skip
            connections.send(HEAD, [order])
            end(worker, lambda: connections.send(HEAD, [{"op": "stop", "id": order["id"]}]))
            while not any(is_last(each) for _, messages in await news.get() for each in messages):
                pass
            return {file.stem for file in Path().glob("*.saved")}, is_alive(pid_in("deaf"))
        finally:
            connections.close()
            await asyncio.to_thread(product.finish, worker)

    return asyncio.run(asyncio.wait_for(scenario(), 60))


@pytest.mark.parametrize("helper_stays", [False, True])
@pytest.mark.parametrize("by", ["the pilot", "the batch system"])
def test_handlers_behind_a_shell_that_dies_of_term_get_their_time(by, helper_stays):
    def end(worker, stop):
        for name in ("deaf", "daemon", "solver"):
            pid_in(name)
        if by == "the pilot":
            stop()
        else:  # In Slurm's order, in which the worker's own signal is still to come.
            sentinel = psutil.Process(worker.pid).children()[0].children()[0]
            sentinel.terminate()
            worker.send_signal(
                signal.SIGSTOP
            )  # So that it finds the solver ignoring TERM, as the deaf one does.
            os.killpg(pid_in("first"), signal.SIGTERM)
            wait_for(lambda: process_tree.status(pid_in("solver")).ignores_term, "the solver's handler")
            worker.send_signal(signal.SIGCONT)
            wait_for(Path("solver.saved").exists, "the solver to save", seconds=20)
            os.kill(pid_in("deaf"), signal.SIGKILL)

    Path("solver.sh").write_text(SOLVER)
    assert run(SCRIPT, end, helper_stays) == ({"daemon", "solver"}, False)


def test_a_handler_that_never_ends_is_killed_when_its_time_is_up():
    script = """sh -c 'trap : TERM; echo $$ >deaf; while :; do sleep 0.05; done'; echo never"""
    assert run(script, lambda _, stop: pid_in("deaf") and stop(), grace=0.3) == (set(), False)


@pytest.mark.parametrize("helper_stays", [False, True])
def test_what_a_task_leaves_at_its_own_end_gets_no_time(helper_stays):
    Path("solver.sh").write_text(SOLVER)
    script = "sh solver.sh deaf $$ 0.2 & until [ -s deaf ]; do sleep 0.02; done"
    assert run(script, lambda *_: None, helper_stays) == (set(), False)
