"""A real worker's helpers start tasks at the same time, and go on with prefetched tasks without the worker."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

from ensemble.worker import process_tags, protocol
from launch_methods.rank_variables import NAMES
from tests.support import product
from tests.support.injected_failures import here, is_alive, pid_in
from tests.support.waiting import until

# Here every task counts as short, however busy the computer is, and a prefetched one is never overdue.
WORKER = """
import errno, os, sys
os.environ["GPUS"] = "a,b"
from ensemble.worker import protocol
protocol.PREFETCH_SECONDS = 600
from ensemble.worker import files, main, output_search, processes, runner
runner._UNANNOUNCED_SECONDS = 600
# A slow pattern soon ends its process.
output_search.BLOCK_SECONDS, output_search._give_up = 0.05, lambda *_: None

nameless = files.nameless
def nameless_unless_full(text):
    if os.path.exists("full"):
        raise OSError(errno.ENOSPC, "full")
    return nameless(text)
files.nameless = nameless_unless_full

spawn = processes.Processes._spawn
def spawn_as_told(self, task, now):
    self._last_starts[0] = now if {helpers_stay} else now - 2
    spawn(self, task, now)
processes.Processes._spawn = spawn_as_told
sys.exit(main.main(["contact.json", "head"]))
"""
JOB_TAG = process_tags.of_job(__file__, os.getpid())
PLACE = {
    "pin": [], "variables": {}, "if_pinned": {}, "unset": [], "listed": "", "gpu_variable": "", "shell": "",
}  # fmt: skip


class Pilot:
    """Stands in for the pilot of one real worker. Tasks are known by small numbers, and have no sandbox."""

    def __init__(self, helpers_stay):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            contact = protocol.Contact(
                addresses=["127.0.0.1"], port=listener.getsockname()[1], secret="00", tag=JOB_TAG, ended_jobs=[],
                beat_seconds=60, release=[],
            )  # fmt: skip
            Path("contact.json").write_text(json.dumps(contact))
            self.worker = product.start(sys.executable, "-c", WORKER.format(helpers_stay=helpers_stay))
            self.connection, _ = listener.accept()
        self.connection.sendall(challenge := bytes(protocol.CHALLENGE_BYTES))
        answer = self.connection.recv(protocol.CHALLENGE_BYTES + protocol.PROOF_BYTES, socket.MSG_WAITALL)
        self.connection.sendall(protocol.proof(b"\0", "pilot", challenge, answer[: protocol.CHALLENGE_BYTES]))
        self.connection.settimeout(60)
        self.lines, self.news = protocol.Lines(), {}
        self.set_up()

    def set_up(self, **variables):
        self.send(
            protocol.Setup(
                op="setup", variables=variables, names=NAMES, node="node", shared=os.getcwd(), origin=os.getcwd(),
                local_scratch="", log=str(here("log")), notice_reach="", reset="",
            )
        )  # fmt: skip

    def send(self, *orders):
        self.connection.sendall(json.dumps(orders).encode() + b"\n")

    def stop(self, number):
        self.send(protocol.Stop(op="stop", id=JOB_TAG + number))

    def last_word_on(self, number):
        """The news that the task has ended, or has been given back."""
        while number not in self.news:
            data = self.connection.recv(2**16)
            assert data, "the worker has ended"
            for each in self.lines.feed(data):
                if each["op"] in ("ended", "returned"):
                    assert self.news.setdefault(each["id"] - JOB_TAG, each) is each, "it came twice"
        return self.news[number]

    def wait_for_a_whole_step(self, number):
        """Returns when the worker has acted on all orders so far. It takes a task with this number for that."""
        self.send(task(number, "true", placed=True, task_class=number))
        self.last_word_on(number)


def task(number, text, placed=False, task_class=0, **more):
    form = protocol.Form(
        task_class=task_class, shared=os.getcwd(), stage_path="p/s", stage_name="s", record=False, frame="", steps="",
        has_more_to_do=False, ignores_term=False,
    )  # fmt: skip
    order = {
        "op": "run",
        "id": JOB_TAG + number,
        "uid": f"t{number}",
        "name": "",
        "form": form,
        "place": None,
    }
    return (
        order
        | {"argv": ["/bin/sh", "-c", text]}
        | ({"place": 0, "new_place": PLACE} if placed else {})
        | more
    )


def logged():
    return Path("log").read_text().splitlines()


@pytest.fixture
def pilot(request):
    made = Pilot(helpers_stay=getattr(request, "param", True))
    yield made
    made.worker.send_signal(signal.SIGCONT)
    made.connection.close()
    assert product.finish(made.worker).stderr == ""


@pytest.mark.parametrize("pilot", [False, True], indirect=True, ids=["new helpers", "helpers that stay"])
def test_several_starts_are_under_way_at_once(pilot):
    """A start lasts until the named pipe that takes its output has a reader, and the last one gets one first."""
    numbers = range(1, 9)
    for number in numbers:
        os.mkfifo(f"pipe{number}")
    pilot.send(*(task(n, f"echo {n}", placed=True, redirection=(">", f"pipe{n}", False)) for n in numbers))
    for number in reversed(numbers):
        assert Path(f"pipe{number}").read_text() == f"{number}\n"
        assert pilot.last_word_on(number)["status"] == 0
        assert set(pilot.news) == set(numbers[number - 1 :])


def test_successors_start_while_the_worker_stands_still_and_each_keeps_its_own_output(pilot):
    unblock = f"{sys.executable} -Sc 'import os; os.set_blocking(1, False)'"
    successors = [task(n, f"printf {n}; echo e{n} >&2") for n in range(2, 20)]
    last = task(20, "grep flags /proc/self/fdinfo/1; echo done >last")
    pilot.send(*successors, last, task(1, f"{unblock}; {until('go')}", placed=True))
    pilot.wait_for_a_whole_step(99)
    pilot.worker.send_signal(signal.SIGSTOP)
    Path("go").touch()
    product.wait_for_file("last")
    pilot.worker.send_signal(signal.SIGCONT)
    assert "successor" not in pilot.last_word_on(20)
    assert [pilot.news[n]["successor"] - JOB_TAG for n in range(1, 20)] == [*range(2, 21)]
    assert all(pilot.news[n]["status"] == 0 and pilot.news[n]["usage"][1] > 0 for n in range(1, 21))
    *lines, flags = logged()
    assert sorted(lines) == sorted(
        line for n in range(2, 20) for line in (f"t{n} 1 out| {n}", f"t{n} 1 err| e{n}")
    )
    assert not int(flags.split()[-1], 8) & os.O_NONBLOCK


def test_what_a_successor_leaves_is_gone_before_the_next_and_a_failure_ends_the_series(pilot):
    pilot.send(
        task(2, "setsid env -i sleep 200 & echo $! >daemon; printf left"),
        task(3, "[ ! -e /proc/$(cat daemon) ] && head -c 3000000 /dev/zero | tr '\\0' x"),
        task(4, "", command="echo said >&201"),
        task(5, "", command=":"),
        task(6, "echo why >&2; exit 3"),
        task(7, "touch never"),
        task(1, until("go"), placed=True),
    )
    pilot.wait_for_a_whole_step(99)
    Path("go").touch()
    failed = pilot.last_word_on(6)
    assert (failed["status"], failed["stderr"], "successor" in failed) == (3, "why\n", False)
    assert [(pilot.news[n]["status"], pilot.news[n]["report"]) for n in range(2, 6)] == [
        (0, ""), (0, ""), (0, "said\n"), (0, ""),
    ]  # fmt: skip
    assert logged()[0] == "t2 1 out| left" and Path("log").read_text().count("x") == 3_000_000
    pilot.stop(7)
    assert pilot.last_word_on(7)["op"] == "returned" and not Path("never").exists()


@pytest.mark.parametrize("how", ["stopped", "its helper is killed"])
def test_a_successor_that_hangs_ends_under_its_own_name_and_those_behind_it_come_back(pilot, how):
    pilot.send(task(2, "echo $$ >hanging; exec sleep 200"), task(3, "touch never"))
    pilot.send(task(1, until("go"), placed=True))
    pilot.wait_for_a_whole_step(99)
    Path("go").touch()
    hanging = pid_in("hanging")
    if how == "stopped":
        pilot.stop(2)
    else:
        psutil.Process(hanging).parent().kill()
    assert pilot.last_word_on(2)["status"] < 0 and pilot.last_word_on(1)["status"] == 0
    assert not is_alive(hanging)
    pilot.stop(3)
    assert pilot.last_word_on(3)["op"] == "returned" and not Path("never").exists()


def test_a_helper_examines_its_tasks_and_one_that_dies_of_a_pattern_has_still_succeeded(pilot):
    def examined(number, text, pattern="(a+)"):
        file = f"out{number}"
        examine = protocol.Examine(
            directory=os.getcwd(), creates=[file], rules=[("x", file, pattern)], digest="d", stdout="", patience=0
        )  # fmt: skip
        return task(number, f"echo {text} >{file}", examine=examine)

    slow, lacking = examined(4, "a" * 60 + "!", "(a+)+$"), examined(5, "a") | {"argv": ["/bin/true"]}
    pilot.send(examined(2, "a"), examined(3, "aa"), slow, lacking, task(1, until("go"), placed=True))
    pilot.wait_for_a_whole_step(99)
    pilot.worker.send_signal(signal.SIGSTOP)
    Path("go").touch()
    product.wait_for_file("out4")
    pilot.worker.send_signal(signal.SIGCONT)
    assert pilot.last_word_on(5)["findings"]["missing"] == ["out5"]
    assert [pilot.news[n]["findings"]["values"] for n in (2, 3)] == [[["x", "a"]], [["x", "aa"]]]
    assert pilot.news[4]["status"] == 0 and "cut short" in pilot.news[4]["findings"]["notes"][0][1]


def test_a_successor_gets_the_latest_setup(pilot):
    pilot.send(task(2, "echo $NODES"), task(1, until("go"), placed=True))
    pilot.wait_for_a_whole_step(98)
    pilot.set_up(NODES="fewer")
    pilot.wait_for_a_whole_step(99)
    Path("go").touch()
    assert pilot.last_word_on(2)["status"] == 0 and logged() == ["t2 1 out| fewer"]


def on_gpu(number, position, **more):
    place = PLACE | {"variables": {"GPUS": str(position)}, "listed": "GPUS"}
    return task(number, "echo $GPUS", place=position, new_place=place, **more)


def test_a_refused_start_does_not_leave_its_helper_in_the_place_of_an_earlier_task(pilot):
    pilot.send(on_gpu(1, 0))
    assert pilot.last_word_on(1)["status"] == 0
    Path("full").touch()
    pilot.send(on_gpu(2, 1, command=":"))
    assert pilot.last_word_on(2)["full"] == "full"
    pilot.send(on_gpu(3, 1))
    assert pilot.last_word_on(3)["status"] == 0 and logged() == ["t1 1 out| a", "t3 1 out| b"]


@pytest.mark.parametrize("more", [{}, {"command": "echo $GPUS"}], ids=["no shell", "a shell"])
def test_a_task_whose_gpu_is_not_in_the_workers_list_does_not_run(pilot, more):
    pilot.send(on_gpu(1, 2, **more))
    assert pilot.last_word_on(1)["report"] == "no_gpu\t0\tnode\t1\tthe launcher's list of its GPUs is 'a,b'\n"
    assert not Path("log").exists()


def test_reports_arrive_whole_and_a_replaced_shell_does_not_end_the_series(pilot):
    replaced = r"printf 'replaced\t0\tnode\t0\tPATH=%s\n' $RP_TASK_ID >&201"
    pilot.send(
        task(2, "", command=replaced),
        task(3, "", command="echo begun >third; printf %0100000d 0 >&201"),
        task(4, "", command=f"{replaced}; exit 3"),
        task(1, until("go"), placed=True),
    )
    pilot.wait_for_a_whole_step(99)
    pilot.worker.send_signal(signal.SIGSTOP)
    Path("go").touch()
    product.wait_for_file("third")
    pilot.worker.send_signal(signal.SIGCONT)
    assert pilot.last_word_on(4)["report"] == "command\t0\tnode\t3\tPATH=t4\n"
    assert [pilot.last_word_on(n)["report"] for n in (2, 3)] == ["", "0" * 100_000]


def test_no_success_is_reported_of_a_series_that_the_batch_systems_term_has_reached(pilot):
    """Slurm signals one process after the other. Here it has yet to come to the helper and the worker."""
    saves = f"trap 'exit 0' TERM; echo $$ >first; {until('never')}"
    pilot.send(task(2, "echo $$ >second; exec sleep 200"), task(1, saves, placed=True))
    pilot.wait_for_a_whole_step(99)
    oldest_child = min(
        psutil.Process(pilot.worker.pid).children(), key=lambda each: (each.create_time(), each.pid)
    )
    (sentinel,) = oldest_child.children()
    first = pid_in("first")
    pilot.worker.send_signal(signal.SIGSTOP)
    sentinel.terminate()
    os.kill(first, signal.SIGTERM)
    second = pid_in("second")
    pilot.worker.send_signal(signal.SIGCONT)
    with pytest.raises(AssertionError, match="the worker has ended"):
        pilot.last_word_on(1)
    pilot.worker.wait()
    assert not is_alive(second)
