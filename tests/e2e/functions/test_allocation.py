"""When an `Executor` asks for its allocation, and when it gives it back."""

import concurrent.futures as futures
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from ensemble import Executor
from tests.support import product
from tests.support.waiting import wait_for

SLEEPER = """
    import pathlib, time
    from ensemble import Executor

    def sleep(n):
        pathlib.Path("started").write_text("yes")
        time.sleep(600)

    with Executor(cpus=1) as pool:
        waiting = [pool.submit(sleep, n) for n in range(3)]
"""


def test_leaving_the_block_finishes_all_calls_and_ends_all_processes():
    with Executor(cpus=2) as pool:
        assert pool.session is None
        pool.map(os.mkdir, [f"unread-{n}" for n in range(9)], buffersize=2)
        later = pool.map(abs, range(9), buffersize=2)
        last = pool.submit(abs, -1)
    assert last.done() and list(later) == list(range(9)) and len(list(Path().glob("unread-*"))) == 9
    assert product.inspect()["state"] == "DONE" and not product.processes()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_an_exception_in_the_block_ends_what_runs(gate):
    with pytest.raises(KeyError), Executor(cpus=1) as pool:
        running, waiting = pool.submit(gate), pool.submit(gate)
        wait_for(running.running, "the first call")
        raise KeyError
    assert running.exception().kind == "canceled" and waiting.cancelled()
    assert product.inspect()["state"] == "CANCELED"
    wait_for(lambda: not product.processes(), "the processes to end")


@pytest.mark.parametrize(
    ("number", "ending"),
    [(signal.SIGINT, ""), (signal.SIGINT, "    waiting[0].result()"), (signal.SIGKILL, "")],
)
def test_ctrl_c_and_the_clients_death_give_it_back(number, ending):
    client = product.start(sys.executable, product.write(SLEEPER + "    " + ending, "script.py"))
    product.wait_for_file("started")
    os.killpg(client.pid, number)
    product.finish(client, -number)
    wait_for(lambda: not product.processes(), "the processes to end")
    found = product.inspect()
    assert found["state"] == "CANCELED" and {task["state"] for task in found["tasks"]} == {"CANCELED"}


def finish_one_and_cancel_one(pool, gate):
    first, second = pool.submit(gate), pool.submit(gate)
    wait_for(lambda: len(product.inspect()["tasks"]) == 2 and first.running(), "both calls to arrive")
    assert second.cancel()
    wait_for(lambda: product.inspect()["tasks"][1]["state"] == "CANCELED", "the pilot to hear of it")
    gate.open()
    first.result()


def test_calls_that_the_script_cancels_do_not_fail_the_session(gate):
    with Executor(cpus=1) as pool:
        finish_one_and_cancel_one(pool, gate)
    assert product.inspect()["state"] == "DONE"


def test_an_interrupt_after_the_last_call_was_withdrawn_is_still_the_sessions_cause(gate):
    with pytest.raises(KeyboardInterrupt), Executor(cpus=1) as pool:
        finish_one_and_cancel_one(pool, gate)
        raise KeyboardInterrupt
    found = product.inspect()
    assert (found["state"], found["cause"]["message"]) == ("CANCELED", "the user pressed Ctrl-C")


def test_a_script_without_a_block_waits_at_its_end():
    Path("helper.py").write_text("def touch(name): open(name, 'w').close()")
    product.script("import ensemble, helper; ensemble.Executor().submit(helper.touch, 'made')")
    assert os.path.exists("made") and product.inspect()["state"] == "DONE"


def test_an_idle_allocation_is_given_back_and_asked_for_again():
    with Executor(idle_timeout=1) as pool:
        first = pool.submit(os.getpid).result()
        wait_for(lambda: product.inspect()["state"] == "DONE", "the pilot to tire")
        assert pool.submit(os.getpid).result() != first
    assert [task["state"] for task in product.inspect()["tasks"]] == ["DONE", "DONE"]


def test_a_canceled_session_fails_its_futures_and_takes_no_more(gate):
    with Executor(cpus=1) as pool:
        submitted = [pool.submit(gate) for _ in range(2)]
        product.wait_for_file("started")
        product.ensemble("cancel", "last")
        assert [each.exception().kind for each in submitted] == ["canceled"] * 2
        with pytest.raises(futures.BrokenExecutor, match="Make a new one"):
            pool.submit(abs, 1)


def test_a_plan_of_the_script_submits_nothing():
    text = """
        from ensemble import Executor
        with Executor("ornl.frontier", project="ABC123", walltime=60, nodes=2) as pool:
            pool.options(ranks=16, gpus_per_rank=1).submit(print).result()
    """
    [task] = json.loads(product.ensemble("plan", product.write(text, "script.py"), "--json").stdout)["tasks"]
    assert len(task["ranks"]) == 16 and not os.path.exists("sessions")
