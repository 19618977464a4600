"""Programs as futures, and futures as what a call or a task comes after."""

import asyncio
import concurrent.futures as futures
import csv
import os
import sys
import time
from pathlib import Path

import pytest

from ensemble import Executor, Task
from ensemble.exceptions import CallFailed, InputError
from tests.support import product
from tests.support.waiting import wait_for


def stored(pool, future):
    return next(task for task in product.inspect(pool.session)["tasks"] if task["uid"] == future.uid)


def test_a_program_has_ranks_gpus_staging_results_and_retries(pool, tmp_path):
    (tmp_path / "in.txt").write_text("2.5")
    task = Task(
        name="solver",
        executable='echo "rank $ENSEMBLE_RANK has $CUDA_VISIBLE_DEVICES, E = $(cat in.txt)"',
        pre_launch=["test -e tried || { touch tried; exit 1; }"],
        ranks=2,
        gpus_per_rank=1,
        upload_input_data=[f"{tmp_path}/in.txt"],
        download_output_data=[f"STDOUT > {tmp_path}/out.txt"],
        results={"energy": r"E = (\S+)"},
        retries=1,
        retry_pause=0,
    )
    future = pool.submit_task(task)
    assert task.path == str(pool.session / "sandbox" / task.uid)
    assert future.result() is task
    assert (task.state, task.exit_code, task.result_values) == ("DONE", 0, {"energy": 2.5})
    lines = sorted((tmp_path / "out.txt").read_text().splitlines())
    assert lines == ["rank 0 has 0, E = 2.5", "rank 1 has 1, E = 2.5"]
    assert stored(pool, future)["path"].endswith("/tasks/solver")


def test_a_task_that_is_not_done_raises_its_cause(pool):
    task = Task(executable="echo no input >&2; exit 3")
    with pytest.raises(CallFailed, match="status 3") as caught:
        pool.submit_task(task).result()
    assert f"{task.uid}.err:\n  no input" in str(caught.value.__cause__)
    assert caught.value.kind == "exit" and (task.state, task.exit_code) == ("FAILED", 3)
    assert pool.submit_task(Task(executable="true", creates=["out"])).exception().kind == "missing_output"
    error = pool.submit_task(Task(function=int, args=("x",))).exception()
    assert type(error) is CallFailed and type(error.__cause__) is ValueError


def test_a_task_with_a_function_runs_in_its_sandbox(pool):
    task = Task(function=lambda n: (os.getcwd(), n), args=(pool.submit(abs, -4),))
    assert pool.submit_task(task).result().result == (task.path, 4)


def test_futures_arrive_as_results_wherever_they_are_among_the_arguments(pool, gate):
    held, done = pool.submit(gate), pool.submit(abs, -1)
    done.result()
    ranks = pool.options(ranks=2).submit(lambda _: os.environ["ENSEMBLE_RANK"], held)
    large = pool.submit(bytes, 2**20)
    both = pool.submit(lambda a, b, c: (a, b, len(c)), held, [{"ranks": ranks}, done, done], c=large)
    alone = pool.options(pre_exec=["true"]).submit(lambda *given: given, both, ranks)
    assert not alone.done()
    gate.open()
    assert both.result() == ("started", [{"ranks": ["0", "1"]}, 1, 1], 2**20)
    assert alone.result() == (both.result(), ["0", "1"])
    assert list(pool.map(str, [1, done, 2, 3, ranks])) == ["1", "1", "2", "3", "['0', '1']"]


def test_the_future_of_a_task_arrives_as_that_task(pool, gate):
    def read(task):
        return task.name, task.state, task.result_values, Path(task.path, "out").read_text(), task.result

    program = Task(
        name="md", executable="echo 7 | tee out", results={"n": r"(\d+)"}, after=[pool.submit(gate)]
    )
    function = Task(name="f", function=lambda: Path("out").write_text("text"))
    found = pool.map(read, [pool.submit_task(program), pool.submit_task(function)])
    gate.open()
    assert list(found) == [("md", "DONE", {"n": 7}, "7\n", None), ("f", "DONE", {}, "text", 4)]


@pytest.mark.parametrize("fields", [{}, {"pre_exec": ["true"]}], ids=["pooled", "alone"])
def test_a_call_takes_more_results_than_fit_a_pipe_or_a_variable(pool, fields):
    parts = [pool.submit(lambda n: str(n % 10) * 1000, n) for n in range(200)]
    whole = "".join(str(n % 10) * 1000 for n in range(200))
    joined = [pool.options(**fields).submit("".join, parts) for _ in range(3)]
    assert [each.result() for each in joined] == [whole] * 3


def test_a_spawned_child_of_a_call_with_futures_finds_the_scripts_functions():
    source = """
        import multiprocessing
        from ensemble import Executor

        def double(n):
            return 2 * n

        def spread(function, numbers):
            with multiprocessing.get_context("spawn").Pool(1) as children:
                return children.map(function, numbers)

        with Executor(cpus=1) as pool:
            print(pool.submit(spread, double, pool.submit(list, range(3))).result())
    """
    assert product.script(source).stdout == "[0, 2, 4]\n"


def test_a_chain_goes_on_while_the_script_stands_still():
    source = """
        import os, signal, time
        from ensemble import Executor

        def stop(pid):
            while not os.path.exists("sent"):
                time.sleep(0.01)
            os.kill(pid, signal.SIGSTOP)
            return 0

        def wake(n, pid):
            os.kill(pid, signal.SIGCONT)
            return n

        with Executor(cpus=2) as pool:
            future = pool.submit(stop, os.getpid())
            for _ in range(50):
                future = pool.submit(lambda n: n + 1, future)
            last = pool.submit(wake, future, os.getpid())
            pool.submit(lambda: open("sent", "w").close())
            print(last.result())
    """
    assert product.script(source).stdout == "50\n"


def test_a_result_on_its_way_is_loaded_only_if_the_script_asks(pool, gate, tmp_path):
    (tmp_path / "not_here.py").write_text("class Thing: size = 5")

    def make(_):
        sys.path.append(str(tmp_path))
        return __import__("not_here").Thing()

    class Loud:
        def __reduce__(self):
            return lambda name: (tmp_path / f"{name}-{os.getpid()}").touch(), ("loaded",)

    held = pool.submit(gate)
    loud, unreadable = pool.submit(lambda _: Loud(), held), pool.submit(make, held)
    last = pool.submit(str, loud)
    pool.options(after=[unreadable]).submit(int)
    gate.open()
    assert last.result() == "None" and not (tmp_path / f"loaded-{os.getpid()}").exists()
    assert loud.exception() is None and (tmp_path / f"loaded-{os.getpid()}").exists()
    assert "lacks the module 'not_here'" in str(unreadable.exception())
    with pytest.raises(CallFailed, match="lacks the module"):
        unreadable.result()


def test_a_failure_fails_what_follows_with_the_first_cause(pool, gate):
    def diverge(_):
        raise ValueError("it diverged")

    first = pool.submit(diverge, pool.submit(gate))
    second = pool.submit(abs, first)
    task = Task(executable="true", after=[second])
    third = pool.submit_task(task)
    mapped = pool.map(abs, [third])
    gate.open()
    third.exception()
    late = pool.submit(abs, pool.submit(abs, third))  # The script knows of the failure by now.
    for future in (second, third, late):
        error = future.exception()
        assert type(error) is CallFailed and error.kind == "exit" and error.__cause__ is first.exception()
        assert "was not run, since it comes after batch" in str(error)
        assert f"/diverge/{first.uid}" in str(error) and "ValueError: it diverged" in str(error)
    with pytest.raises(CallFailed, match="it diverged"):
        list(mapped)
    assert task.state == "CANCELED" and f"{first.uid} failed" in stored(pool, third)["cause"]["message"]
    assert pool.submit(abs, -1).result() == 1


def test_a_cancel_ends_what_follows_and_fails_no_session(gate):
    with Executor(cpus=1) as pool:
        held = pool.submit(gate)
        product.wait_for_file("started")
        task = Task(executable="true", after=[held])
        for pause in (0, 0.05):  # Before it is sent, and after.
            unwanted = pool.submit(len, held) if pause else pool.submit_task(task)
            last = pool.submit(abs, pool.submit(abs, unwanted))
            time.sleep(pause)
            assert unwanted.cancel()
            for error in (last.exception(), pool.submit(abs, unwanted).exception()):
                assert error.kind == "canceled" and f"{unwanted.uid}, which was canceled" in str(error)
        gate.open()
    assert task.state == "CANCELED" and product.inspect(pool.session)["state"] == "DONE"


def test_after_orders_programs_and_gives_their_table(pool, tmp_path):
    runs = [Task(executable=f"echo {n} | tee out; test {n} != 2", results={"n": r"(\d)"}) for n in range(3)]
    submitted = list(map(pool.submit_task, runs))
    gather = Task(executable='cat "$ENSEMBLE_AFTER"', after=submitted, after_at_least="60%")
    reader = Task(executable="cat out", after=[runs[1]], link_input_data=[f"{runs[1].path}/out"])
    strict = pool.options(after=submitted, after_at_least=3).submit(int)
    futures.wait([pool.submit_task(gather), pool.submit_task(reader)])
    with open(f"{gather.path}/{gather.uid}.out") as table:
        assert [row["state"] for row in csv.DictReader(table)] == ["DONE", "DONE", "FAILED"]
    assert Path(reader.path, f"{reader.uid}.out").read_text() == "1\n"
    assert "status 1" in str(strict.exception())
    assert list(pool.options(after=submitted[:2]).map(abs, range(-5, 0))) == [5, 4, 3, 2, 1]


def test_a_task_waits_for_the_files_that_it_stages(pool, gate, tmp_path):
    maker = Task(
        executable="echo 1 > out", after=pool.submit(gate), download_output_data=[f"out > {tmp_path}/out"]
    )
    pool.submit_task(maker)
    linker = pool.submit_task(Task(executable="test -s out", link_input_data=[f"{maker.path}/out"]))
    uploader = pool.submit_task(
        Task(executable="test -s out", upload_input_data=[f"{tmp_path}/out"], after=maker)
    )
    pool.submit_task(Task(executable="true")).result()  # The pilot has had them.
    gate.open()
    assert linker.result().state == uploader.result().state == "DONE"


def test_they_work_with_wait_as_completed_and_asyncio(pool, gate):
    held = pool.submit(gate)
    slow, quick = (
        pool.submit_task(Task(executable="true", after=held)),
        pool.submit_task(Task(executable="true")),
    )
    assert futures.wait([slow, quick], return_when=futures.FIRST_COMPLETED).done == {quick}
    bad = pool.submit_task(Task(executable="false"))
    assert futures.wait([slow, bad], return_when=futures.FIRST_EXCEPTION).done == {bad}

    async def ends():
        waiting = map(asyncio.wrap_future, (held, slow, pool.submit(abs, bad)))
        gate.open()
        return await asyncio.gather(*waiting, return_exceptions=True)

    name, task, error = asyncio.run(ends())
    assert (name, task.state, type(error)) == ("started", "DONE", CallFailed)
    assert set(futures.as_completed([slow, quick, bad])) == {slow, quick, bad}


def test_mistakes_are_refused_at_once(pool):
    future, used = pool.submit(int), Task(executable="true")
    pool.submit_task(used)
    mistakes = {
        "takes a Task, not str": lambda: pool.submit_task("./md"),
        "For a program, write submit_task": lambda: pool.submit(Task(executable="true")),
        "arguments: a future cannot": lambda: pool.submit_task(Task(executable="echo", arguments=[future])),
        "environment: a future cannot": lambda: pool.submit_task(
            Task(executable="env", environment={"A": future})
        ),
        "executable: a future cannot": lambda: pool.submit_task(Task(executable=f"echo {future}")),
        "Make a list of it": lambda: pool.submit(sum, (each for each in [future])),
        "submitted already": lambda: pool.submit_task(used),
        "is taken": lambda: pool.submit_task(Task(executable="true", uid=used.uid)),
        "Give ranks to the Task itself": lambda: pool.options(ranks=2).submit_task(Task(executable="true")),
        "GPU": lambda: pool.submit_task(Task(executable="true", gpus_per_rank=3)),
        "upload_input_data": lambda: pool.submit_task(Task(executable="true", upload_input_data=["lost"])),
        "Submit that first": lambda: pool.submit_task(
            Task(executable="true", after=[Task(executable="true")])
        ),
        "'md' is neither a future": lambda: pool.options(after=["md"]),
        "comes after 1 task": lambda: pool.options(after=[future], after_at_least=2),
        "no result to pass": lambda: pool.options(after=[future], after_at_least=1).submit(abs, future),
        "not of this Executor": lambda: pool.submit(abs, futures.Future()),
        "give the future as an argument": lambda: pool.submit(lambda: future.result() + 1),
        "pass the task's future": lambda: pool.submit(repr, Task(executable="true")),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(InputError, match=message):
            mistake()


def test_a_chain_goes_on_in_the_next_allocation():
    with Executor(cpus=1, idle_timeout=0.2) as pool:
        first = pool.options(pre_exec=["true"]).submit(abs, -1), pool.submit(abs, -2)
        futures.wait(first)
        wait_for(lambda: product.inspect(pool.session)["state"] == "DONE", "the idle job's end")
        assert pool.submit(sum, first).result() == 3
    assert len(product.inspect(pool.session)["jobs"]) == 2
