"""What users of joblib expect of a back end. tests/e2e/docs/test_other_tools.py has it on Slurm, with scikit-learn."""

import os
import threading
import time
from pathlib import Path

import pytest

from ensemble import Executor
from ensemble.exceptions import CallFailed, InputError
from tests.support import product
from tests.support.needs import need_modules
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    need_modules("joblib")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("pool"))
        made = Executor(cpus=3, gpus=1)
    yield made
    made.__exit__(RuntimeError, None, None)  # A test that has failed may have left calls that wait.


@pytest.fixture
def loop(pool):
    """`loop(function, inputs)` runs a `Parallel` on the pool, with the keywords of that and of `on`."""
    from joblib import Parallel, delayed

    from ensemble.adapters.joblib import EnsembleBackend

    shared = EnsembleBackend(pool)

    def run(function, inputs, on=None, **keywords):
        backend = EnsembleBackend(pool.options(**on)) if on else shared
        return Parallel(backend=backend, **keywords)(delayed(function)(each) for each in inputs)

    return run


def tasks(pool, name):
    return [task for task in product.inspect(pool.session)["tasks"] if f"/{name}/" in task["path"]]


def test_n_jobs_counts_the_slots_of_the_job(pool):
    from joblib import effective_n_jobs, parallel_config

    from ensemble.adapters.joblib import EnsembleBackend

    summit = Executor("ornl.summit", project="ABC123", walltime=10, nodes=2)
    with summit, parallel_config(backend=EnsembleBackend(summit.options(gpus_per_rank=1))):
        assert [effective_n_jobs(n) for n in (None, -1, -2, -99, 1, 5)] == [12, 12, 11, 2, 1, 5]
        with pytest.raises(ValueError, match="n_jobs cannot be 0"):
            effective_n_jobs(0)
        assert [summit.options(gpus_per_rank=1, max_running=n).slots for n in (5, 50)] == [5, 12]
    assert summit.session is None
    with pytest.raises(InputError, match=r"expected an ensemble\.Executor, not str"):
        EnsembleBackend("generic.slurm")


def test_a_job_with_one_slot_still_runs_the_loop(loop):
    assert loop(os.getenv, ["ENSEMBLE_GPUS"] * 2, on={"gpus_per_rank": 1}, n_jobs=-1) == ["0", "0"]


def test_n_jobs_is_the_most_that_run_at_once(loop, pool):
    def limited(n):
        Path(f"{n}.here").touch()
        while not Path(f"{n ^ 1}.here").exists():
            time.sleep(0.01)

    loop(limited, range(6), n_jobs=2, pre_dispatch="all")
    ran = tasks(pool, "limited")
    assert max(sum(t["started"] <= each["started"] < t["ended"] for t in ran) for each in ran) == 2


def test_short_items_are_batched_and_a_large_argument_is_stored_once(loop, pool):
    from joblib import Parallel, delayed

    from ensemble.adapters.joblib import EnsembleBackend

    def pick(n, words):
        return words[n]

    words = [f"word {n}" * 10 for n in range(5000)]
    picks = (delayed(pick)(n, words) for n in range(200))
    assert Parallel(backend=EnsembleBackend(pool), batch_size=20)(picks) == words[:200]
    assert len(tasks(pool, "pick")) < 50
    assert (
        len([file for file in pool.session.glob("functions/objects/*") if file.stat().st_size > 400_000]) == 1
    )
    assert loop(abs, range(-30, 0)) == list(range(30, 0, -1))


def test_inner_loops_and_blas_keep_to_the_call(pool):
    from joblib import Parallel, delayed, parallel_config

    from ensemble.adapters.joblib import EnsembleBackend

    def outer():
        inner = Parallel(n_jobs=2)(delayed(os.getpid)() for _ in range(4))
        return set(inner) == {os.getpid()}, os.environ["OMP_NUM_THREADS"]

    for threads in (None, 2):
        with parallel_config(backend=EnsembleBackend(pool), inner_max_num_threads=threads):
            assert Parallel()([delayed(outer)()]) == [(True, str(threads or 1))]


def test_ranks_give_a_list_for_each_item(loop):
    def of_rank(n):
        return n, os.environ["ENSEMBLE_RANK"]

    assert loop(of_rank, [7], on={"ranks": 2}) == [[(7, "0"), (7, "1")]]


def test_an_error_cancels_its_own_loop_and_no_other(loop, pool):
    def held(name):
        if name == "bad":
            raise KeyError(name)
        while not Path(name).exists():
            time.sleep(0.01)
        return name

    # Two run, and two wait behind their limit.
    other = loop(held, ["a", "a", "a", "a"], n_jobs=2, return_as="generator")
    with pytest.raises(KeyError, match="bad") as caught:
        loop(held, ["bad", *["b"] * 20], pre_dispatch="all")
    assert "in held" in str(caught.value.__cause__)
    wait_for(lambda: sum(task["state"] == "CANCELED" for task in tasks(pool, "held")) >= 15, "the cancels")
    Path("a").touch()
    assert list(other) == ["a"] * 4


def test_results_can_come_as_they_end(loop):
    def after(name):
        while not Path(name).exists():
            time.sleep(0.01)
        return name

    results = loop(after, ["late", "."], return_as="generator_unordered")
    assert next(results) == "."
    Path("late").touch()
    assert list(results) == ["late"]


def test_no_failure_leaves_the_loop_waiting(loop):
    with pytest.raises(InputError, match="cannot be sent to another process"):
        loop(id, [*range(20), threading.Lock()], batch_size=1)
    with pytest.raises(CallFailed):
        loop(os._exit, [3])
    with pytest.raises(InputError, match="GPU"):
        loop(abs, [1], on={"gpus_per_rank": 2})
