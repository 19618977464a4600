"""What a script or a call may do by mistake, and must neither get wrong results nor hang for."""

import array
import io
import itertools
import os
import subprocess
import sys
from collections import deque
from concurrent.futures import Future, wait
from pathlib import Path

import pytest

from ensemble import Executor
from ensemble.exceptions import CallFailed, InputError


@pytest.mark.parametrize("kind", [list, set, deque, bytearray, dict.fromkeys])
def test_map_takes_a_container_as_it_is(pool, kind):
    todo = kind(range(9))
    results = pool.map(abs, todo, buffersize=4)
    todo.clear()
    assert list(results) == list(range(9))


def test_map_takes_views_and_typed_arrays_as_they_are(pool):
    table, typed = {n: n for n in range(9)}, array.array("i", [2] * 9)
    results = pool.map(pow, table.values(), typed, buffersize=4)
    table.clear()
    del typed[:]
    assert list(results) == [n * n for n in range(9)]


@pytest.mark.parametrize("raised", [SystemExit(), SystemExit(3), KeyboardInterrupt(), GeneratorExit()])
def test_a_call_cannot_end_the_script(pool, raised):
    def leave(_):
        raise raised

    with pytest.raises(CallFailed, match=f"raised {type(raised).__name__}") as caught:
        list(pool.map(leave, [1]))
    assert "in leave" in str(caught.value.__cause__)


def test_nor_can_one_rank(pool):
    future = pool.options(ranks=2).submit(lambda: os.environ["RANK"] == "1" and sys.exit())
    assert isinstance(error := future.exception(), CallFailed) and error.rank == 1


@pytest.mark.parametrize(
    "spoil",
    [
        lambda: (sys.stdout.close(), sys.stderr.close()),
        lambda: (os.close(1), os.close(2)),
        lambda: vars(sys).update(stdout=io.StringIO(), stderr=None),
        lambda: vars(sys).update(stdout=io.TextIOWrapper(sys.stdout.buffer), stderr=os.fdopen(2, "w")),
        lambda: vars(sys).update(stdout=io.TextIOWrapper(sys.stdout.detach())),
        lambda: [os.dup2(os.open(os.devnull, os.O_WRONLY), n) for n in (1, 2)],
    ],
)
def test_a_call_cannot_spoil_the_output_of_the_next(pool, spoil):
    def speak():
        print("out")
        print("err", file=sys.stderr)
        subprocess.run("echo child; echo child >&2", shell=True, check=True)
        return os.getpid()

    first = pool.submit(lambda: (spoil(), os.getpid())[1]).result()
    future = pool.submit(speak)
    assert future.result() == first
    printed = [next(pool.session.rglob(f"{future.uid}.{end}")).read_text() for end in ("out", "err")]
    assert printed == ["out\nchild\n", "err\nchild\n"]


def test_what_makes_no_sense_in_a_call_is_explained(pool):
    with pytest.raises(InputError, match=r"Pass future\.result\(\)"):
        pool.submit(len, [Future()])
    with pytest.raises(InputError, match="calls cannot submit calls"):
        pool.submit(lambda: pool.submit(int))
    with pytest.raises(InputError, match="Give a function's to submit"):
        pool.options(arguments=[1])


def test_a_result_that_the_script_cannot_load(pool, tmp_path):
    (tmp_path / "only_there.py").write_text("class Thing: pass")

    def make(directory):
        sys.path.append(directory)
        return __import__("only_there").Thing()

    with pytest.raises(CallFailed, match="the call succeeded, but this script lacks the module 'only_there'"):
        pool.submit(make, str(tmp_path)).result()


def test_a_callback_may_wait_for_another_call(pool, gate):
    seen = Future()

    def chain(_):
        wait([second := pool.submit(abs, -2)])
        seen.set_result(second.result() + pool.submit(abs, -3).result())

    first = pool.submit(gate)
    first.add_done_callback(lambda _: sys.exit())
    first.add_done_callback(chain)
    gate.open()
    assert seen.result(60) == 5


def test_the_end_of_a_pool(pool, gate):
    called = []
    with Executor(cpus=1) as other:
        with pytest.raises(InputError, match=r"another Executor has shared\. Use this one's share\(\)\.$"):
            pool.submit(len, other.share([1]))
        child = other.submit(lambda: subprocess.Popen(["sleep", "60"]).pid).result()
        results = other.map(abs, itertools.count(), buffersize=4)
        next(results)
        last = other.submit(gate)
        last.add_done_callback(lambda _: other.shutdown())
        last.add_done_callback(called.append)
        gate.open()
    assert called == [last] and not Path(f"/proc/{child}/exe").exists()
    with pytest.raises(RuntimeError, match="this map was cut short"):
        list(results)
