"""`Executor` as the standard library's interface."""

import asyncio
import concurrent.futures as futures
import itertools
import os
import select
import signal
import threading
import time
from pathlib import Path

import pytest

from ensemble import Executor
from ensemble.exceptions import CallFailed, InputError
from ensemble.functions.warm import TOKENS
from tests.support import product
from tests.support.needs import unavailable
from tests.support.waiting import wait_for


def calls(pool, name):
    found = product.inspect(pool.session)["tasks"]
    return [task for task in found if f"/{name}/" in task["path"]]


def test_lambdas_closures_and_classes_travel(pool):
    class Point:
        def __init__(self, x):
            self.x = x

    offset = 10
    assert isinstance(pool, futures.Executor)
    assert pool.submit(lambda a, fn: a + fn + offset, 1, fn=2).result() == 13
    moved = pool.submit(lambda point: Point(point.x + 1), Point(1)).result()
    assert type(moved) is Point and moved.x == 2


def test_map_wait_as_completed_and_asyncio(pool):
    assert list(pool.map(pow, range(600), itertools.repeat(2))) == [n * n for n in range(600)]
    assert list(pool.map(abs, [])) == []
    submitted = [pool.submit(abs, -n) for n in range(5)]
    assert sorted(each.result() for each in futures.as_completed(submitted)) == list(range(5))
    assert futures.wait(submitted).done == set(submitted)

    async def both():
        loop = asyncio.get_running_loop()
        return await asyncio.wrap_future(pool.submit(abs, -1)), await loop.run_in_executor(pool, abs, -2)

    assert asyncio.run(both()) == (1, 2)


def test_a_callback_may_submit(pool):
    chained = futures.Future()
    pool.submit(abs, -1).add_done_callback(lambda done: chained.set_result(pool.submit(str, done.result())))
    assert chained.result(60).result() == "1"


def test_an_exception_comes_back_with_its_remote_traceback(pool):
    def divide(n):
        return 1 / n

    error = pool.submit(divide, 0).exception()
    assert type(error) is ZeroDivisionError
    assert f'"{__file__}"' in str(error.__cause__) and "return 1 / n" in str(error.__cause__)
    [call] = calls(pool, "divide")
    assert call["cause"]["message"] == "the function raised ZeroDivisionError: division by zero"
    assert "return 1 / n" in Path(call["stderr"]).read_text()
    results = pool.map(divide, [1, 0, 2])
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_what_cannot_travel_is_explained(pool):
    class Picky(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def fussy():
        raise Picky(1, 2)

    with pytest.raises(InputError, match=r"an argument cannot be sent.*lock"):
        pool.submit(id, threading.Lock())
    with pytest.raises(TypeError, match="lock"):
        pool.submit(threading.Lock).result()
    with pytest.raises(CallFailed, match="raised Picky: 1 and 2") as caught:
        pool.submit(fussy).result()
    assert "in fussy" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("die", "kind", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), "signal", "SIGSEGV"),
        (lambda: os._exit(7), "exit", "status 7"),
        (lambda: os._exit(0), "exit", "before the function had returned"),
    ],
)
def test_a_crash_fails_only_its_own_call(pool, die, kind, words):
    log = Path("log").absolute()

    def work(n):
        with open(log, "a") as stream:
            stream.write(f"{n}\n")
        return die() if n == 150 else n

    submitted = [pool.submit(work, n) for n in range(300)]
    error = submitted.pop(150).exception()
    assert isinstance(error, CallFailed) and error.kind == kind and words in str(error)
    assert [each.result() for each in submitted] == [n for n in range(300) if n != 150]
    assert sorted(map(int, log.read_text().split())) == list(range(300))


def test_a_killed_process_fails_only_its_own_call(pool, gate):
    victim, other = pool.submit(gate, "victim"), pool.submit(gate, "other")
    product.wait_for_file("other")
    os.kill(int(product.wait_for_file("victim")), signal.SIGKILL)
    assert "SIGKILL" in str(victim.exception())
    gate.open()
    assert other.result() == "other"


def test_waiting_calls_can_be_canceled_one_by_one(pool, gate):
    running = [pool.submit(gate, name) for name in "ab"]
    waiting = [pool.submit(os.mkdir, f"made-{n}") for n in range(6)]
    wait_for(lambda: all(each.running() for each in running) and calls(pool, "mkdir"), "the calls")
    assert not running[0].cancel()
    assert waiting[1].cancel() and waiting[4].cancel() and waiting[4].cancel()
    assert futures.wait([waiting[1]], timeout=0).done
    wait_for(lambda: [call["state"] for call in calls(pool, "mkdir")].count("CANCELED") == 2, "the pilot")
    gate.open()
    futures.wait(waiting)
    assert sorted(path.name for path in Path().glob("made-*")) == ["made-0", "made-2", "made-3", "made-5"]


def test_the_command_line_cancels_a_running_call(pool, gate):
    future = pool.options(name="endless").submit(gate)
    product.wait_for_file("started")
    product.ensemble("cancel", pool.session, "endless")
    assert future.exception().kind == "canceled"


def test_short_calls_travel_in_chunks(pool):
    """Without that, each costs a round trip to the pilot, and the rate is a third."""

    def has_followers(_):
        return bool(select.select([TOKENS], [], [], 0)[0])

    assert sum(pool.map(has_followers, range(1000))) > 100


def test_a_long_call_holds_up_no_short_one(pool, gate):
    submitted = [pool.submit(lambda n: gate() if n == 100 else n, n) for n in range(400)]
    long = submitted.pop(100)
    assert not futures.wait(submitted, timeout=60).not_done
    assert not long.done()


def test_each_call_shows_in_inspect_with_its_own_output(pool):
    def chatty(n):
        if n % 3 == 0:
            print("python", n)
        if n == 20:
            os.system("echo child >&2")

    list(pool.map(chatty, range(40)))
    found = calls(pool, "chatty")
    assert [call["state"] for call in found] == ["DONE"] * 40
    for n, call in enumerate(found):
        printed = [
            Path(path).read_text() if os.path.exists(path) else ""
            for path in (call["stdout"], call["stderr"])
        ]
        assert printed == [f"python {n}\n" * (n % 3 == 0), "child\n" * (n == 20)]
    assert "python 6" in product.ensemble("inspect", pool.session, found[6]["uid"]).stdout


def test_output_shows_while_the_call_runs(pool, gate):
    def slowly():
        print("half way")
        gate()
        print("through")

    future = pool.submit(slowly)
    product.wait_for_file("started")
    [call] = wait_for(lambda: calls(pool, "slowly"), "the call")
    assert product.wait_for_file(call["stdout"]) == "half way\n"
    gate.open()
    future.result()
    assert product.output(call) == "half way\nthrough\n"


def test_calls_run_pooled_and_in_their_places(pool):
    if len(os.sched_getaffinity(0)) < 2:
        unavailable("needs two CPUs")

    def where(_):
        variables = [os.environ[f"ENSEMBLE_{name}"] for name in ("TASK", "CPUS")]
        return os.getpid(), os.getcwd(), sorted(os.sched_getaffinity(0)), *variables

    seen = list(pool.map(where, range(50)))
    assert len({pid for pid, *_ in seen}) <= 2
    for (_, directory, mask, path, cpus), call in zip(seen, calls(pool, "where"), strict=True):
        assert (directory, path) == (os.getcwd(), call["path"])
        assert [int(cpus)] == call["ranks"][0]["cpus"]
        assert mask == [int(cpus)]


def test_a_process_never_sees_a_second_set_of_gpus(pool):
    def look():
        time.sleep(0.01)
        return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]

    kinds = [pool.options(gpus_per_rank=n) for n in (0, 1, 1, 1, 2)]
    seen = {each.result() for each in [kind.submit(look) for kind in kinds * 3]}
    assert {gpus for _, gpus in seen} == {"", "0", "1", "0,1"}
    assert len(seen) == len(dict(seen))


def test_an_idle_process_gives_up_its_gpu_to_other_work(pool):
    idle = pool.options(gpus_per_rank=1).submit(os.getpid).result()
    other = pool.options(gpus_per_rank=2, pre_exec="true")
    assert other.submit(os.path.exists, f"/proc/{idle}/exe").result() is False


def test_task_fields_apply(pool, gate):
    def flaky():
        return 1 / (int(os.environ["ENSEMBLE_ATTEMPT"]) - 1)

    assert pool.options(retries=1, retry_pause=0).submit(flaky).result() == 1
    assert pool.options(timeout=0.5).submit(gate).exception().kind == "timeout"
    mine = pool.options(environment={"A": "1"})
    assert mine.submit(os.getenv, "A").result() == "1" and pool.submit(os.getenv, "A").result() is None
    assert (
        mine.options(pre_exec="export A=$A$A", prefix="env B=2")
        .submit(lambda: os.environ["A"] + os.environ["B"])
        .result()
        == "112"
    )
    Path("in.txt").write_text("staged")
    staged = pool.options(upload_input_data=[Path("in.txt").absolute()])
    text, directory = staged.submit(lambda: (Path("in.txt").read_text(), os.getcwd())).result()
    assert text == "staged" and directory.startswith(str(pool.session))


def test_a_function_may_fork_and_use_threads(pool):
    def nested():
        with futures.ProcessPoolExecutor(1) as inner:
            return inner.submit(abs, -4).result()

    assert pool.submit(nested).result() == 4
    assert pool.submit(os.fork).result() > 0
    assert pool.submit(abs, -1).result() == 1


def test_map_reads_only_a_window_ahead(pool):
    taken = itertools.count()
    results = pool.map(abs, (next(taken) for _ in itertools.count()), buffersize=8)
    assert list(itertools.islice(results, 20)) == list(range(20))
    results.close()
    assert next(taken) <= 28


def test_map_times_out(pool, gate):
    with pytest.raises(futures.TimeoutError):
        list(pool.map(gate, ["a"], timeout=0.05))


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda pool: Executor(max_workers=2), "Use `cpus` or `nodes`"),
        (lambda pool: Executor(ranks=2), "give it to options()"),
        (lambda pool: Executor("ornl.frontir"), "ornl.frontier"),
        (lambda pool: Executor("ornl.frontier").submit(abs, 1), "Executor: walltime"),
        (lambda pool: pool.options(rank=2), "Did you mean 'ranks'"),
        (lambda pool: pool.options(executable="ls"), "options: function: a task runs a function"),
        (lambda pool: pool.options(python_env="ml"), "`python_envs` has no 'ml'"),
        (lambda pool: pool.options(gpus_per_rank=3).submit(abs, 1), "Executor/abs"),
        (lambda pool: pool.submit(3), "not submit(f(x))"),
        (lambda pool: pool.map(abs, [1], buffersize=0), "buffersize"),
    ],
)
def test_bad_input_is_refused_at_once(pool, act, words):
    with pytest.raises(InputError) as caught:
        act(pool)
    assert words in str(caught.value) and not os.path.exists("sessions")
