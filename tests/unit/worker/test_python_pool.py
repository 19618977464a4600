"""How the worker shares calls out in chunks. The pipes are real; the processes and the clock are played."""

import json
import os
import select
from collections import deque
from types import SimpleNamespace

import pytest

from ensemble.worker import python_pool, python_process
from ensemble.worker.python_pool import PythonPool

SHORT = 1e-5
SETTING = ["batch/f", "", 1, "", "context", "function", "", "", ""]


class Process:
    """Plays `ensemble.functions.warm`. A call's arguments begin with its seconds."""

    def __init__(self, task):
        self.orders, self.tokens, self.results = (descriptor for descriptor, _ in task.descriptors)
        os.set_blocking(self.orders, False)
        self.chunks, self.made, self.calls, self.ends = [], [], deque(), None

    def take_token(self):
        return bool(select.select([self.tokens], [], [], 0)[0] and os.read(self.tokens, 1))

    def look(self, now):
        if self.ends is None and select.select([self.orders], [], [], 0)[0]:
            _, groups = json.loads(os.read(self.orders, 2**16))
            self.calls = deque(call for _, calls in groups for call in calls)
            self.chunks.append(len(self.calls))
            if self.take_token():
                self.begin(now)

    def begin(self, now):
        self.ends = now + float(self.calls[0][1].split()[0])

    def finish(self):
        self.made.append(int(self.calls.popleft()[0]))
        now, self.ends = self.ends, None
        goes_on = self.take_token()
        os.write(self.results, f"{goes_on:d}\t{now:.6f}\t0\t1\t={self.made[-1]}\t\n".encode())
        if goes_on:
            self.begin(now)


@pytest.fixture
def play(monkeypatch, tmp_path):
    """Runs calls of these seconds, of which the first have a place each. Returns the processes and the news."""
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    for module in (python_pool, python_process):
        monkeypatch.setattr(module, "time", clock)
    processes, poll = [], select.poll()
    starter = SimpleNamespace(start_pooled=lambda task: processes.append(Process(task)))
    pool = PythonPool(0, starter, None, poll)
    pool.define(
        {"task_class": 0, "argv": [], "environment": {}, "node": "n", "shared": "/", "cpus_variable": "C"}
        | {"spares": f"{tmp_path}/spare"}
    )

    def run(seconds, places, padding=""):
        calls = [(n, str(n), f"{each} {padding}") for n, each in enumerate(seconds, 1)]
        order = {"op": "calls", "task_class": 0, "setting": SETTING}
        for cpu in range(places):
            place = {"pin": [], "variables": {"C": str(cpu)}, "if_pinned": {}}
            pool.start(order | {"place": place, "calls": [calls[cpu]]})
        pool.start(order | {"place": None, "calls": calls[places:]})
        news = []
        while True:
            for process in processes:
                process.look(clock.now)
            if not (busy := [each for each in processes if each.ends]):
                return processes, news
            first = min(busy, key=lambda each: each.ends)
            if pool.pause is not None and clock.now + pool.pause < first.ends:
                clock.now += pool.pause + 1e-9
            else:
                clock.now = first.ends
                first.finish()
                for descriptor, _ in poll.poll(0):
                    pool.on_readable(descriptor)
            news += pool.step([])

    yield run
    pool.close()


def tags(news, op):
    return [each["id"] for each in news if each["op"] == op]


def test_chunks_grow_while_calls_prove_short_and_shrink_near_the_end(play):
    processes, news = play([SHORT] * 3000, places=2)
    for process in processes:
        largest = process.chunks.index(max(process.chunks))
        assert process.chunks[0] == 1 and process.chunks[largest] > 250 and process.chunks[-1] <= 8
        assert process.chunks[:largest] == sorted(process.chunks[:largest]) and len(process.chunks) < 25
    assert sorted(tags(news, "ended")) == list(range(1, 3001))
    by_tag = {each["id"]: each for each in news}
    for process in processes:
        assert [by_tag[tag].get("successor") for tag in process.made] == [*process.made[1:], None]
        assert all(by_tag[tag]["outcome"] == f"={tag}" for tag in process.made)


def test_longer_calls_come_one_by_one(play):
    processes, _ = play([0.011] * 16, places=2)
    assert [process.chunks for process in processes] == [[1] * 8] * 2


def test_chunks_shrink_when_calls_get_longer(play):
    (process,), _ = play([SHORT] * 61 + [0.001] * 60 + [0.002] * 12, places=1)
    assert process.chunks[:4] == [1, 8, 22, 50] and max(process.chunks[4:]) <= 11


def test_long_calls_at_the_end_of_one_chunk_are_spread_over_the_processes(play):
    # All four are in the one process's chunk of 50.
    seconds = [SHORT] * 70 + [0.02] * 4 + [SHORT] * 200
    processes, news = play(seconds, places=2)
    assert [sum(seconds[tag - 1] > SHORT for tag in each.made) for each in processes] == [2, 2]
    assert sorted(tags(news, "ended")) == list(range(1, 275))


def test_calls_behind_a_long_one_are_given_back_before_it_ends(play):
    _, news = play([SHORT] * 20 + [0.3] + [SHORT] * 100, places=1)
    assert tags(news, "ended") == list(range(1, 22)) and news[-1]["id"] == 21
    assert sorted(tags(news, "returned")) == list(range(22, 122))


def test_a_chunk_never_overflows_its_pipe(play):
    """That would block the worker for good, should the process die."""
    (process,), news = play([SHORT] * 100, places=1, padding="\N{SNOWMAN}" * 700)
    assert max(process.chunks) == 5 and process.made == tags(news, "ended") == list(range(1, 101))
