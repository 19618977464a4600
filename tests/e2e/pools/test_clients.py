"""Scripts, edits and `submit` with pools, on a Slurm whose partition `gpu` has the GPUs."""

from pathlib import Path

import pytest

from tests.support import product
from tests.support.product import ensemble
from tests.support.waiting import wait_for

SCRIPT = """
    import os
    from ensemble import AppManager, Executor, Pipeline, Stage, Task
    from ensemble.exceptions import Refused

    SITE = {"resource": "generic.slurm", "walltime": 10}
    POOLS = {"sim": {"queue": "gpu"}, "post": {"queue": "cpu"}}

    def where():
        return os.environ["SLURM_JOB_PARTITION"], os.environ["CUDA_VISIBLE_DEVICES"]

    first, added = Task(function=where, pool="post"), Task(function=where, gpus_per_rank=1)
    pipeline = Pipeline(stages=Stage(tasks=first, post_exec=lambda: pipeline.add_stages(Stage(tasks=added))))
    manager = AppManager(pools=POOLS)
    manager.resource_desc, manager.workflow = SITE, [pipeline]
    manager.run()
    print(first.result, added.result)

    with Executor(**SITE, pools=POOLS) as executor:
        futures = [executor.options(**fields).submit(where) for fields in ({"pool": "post"}, {"gpus_per_rank": 1})]
        print(*(future.result() for future in futures))
        program = Task(executable="echo $SLURM_JOB_PARTITION", pool="sim", results={"queue": "(.+)"}, after=futures)
        chain = executor.options(pool="post").submit(
            lambda task, given: (task.result_values, given), executor.submit_task(program), futures
        )
        assert chain.result() == ({"queue": "gpu"}, [future.result() for future in futures])
        try:
            executor.options(pool="post", gpus_per_rank=1).submit(where)
        except Refused as error:
            print(error)
"""


@pytest.fixture
def bed(own_slurm):
    return own_slurm(2, features="partitions")


def test_callbacks_and_calls_get_jobs_of_the_pools_that_they_fit(bed):
    of_manager, of_executor, refusal = product.script(SCRIPT).stdout.splitlines()
    assert of_manager == of_executor == "('cpu', '') ('gpu', '0')"
    assert "does not fit the pool 'post': each rank needs 1 GPU" in refusal
    wait_for(lambda: not bed.jobs(), "an empty queue")


def test_a_running_session_takes_edited_pools_and_keeps_them_for_a_resume(bed):
    wait = {"name": "wait", "command": "echo >{{here}}/began; until [ -e {{here}}/go ]; do sleep 0.1; done"}
    study = {
        "resource": {"resource": "generic.slurm", "walltime": 10},
        "pools": {"post": {"queue": "cpu"}},
        "tasks": [wait | {"pool": "post"}],
    }
    product.run(study, "--incremental", "--detach")
    product.wait_for_file("began")
    assert "no pool 'sim'" in ensemble("submit", "last", "--pool", "sim", "--", "true", status=2).stderr
    ensemble("submit", "last", "--pool", "post", "--name", "late", "--", "true")

    study["pools"]["sim"] = {"queue": "gpu"}
    flaky = "touch {{here}}/go; test -e {{here}}/mended"
    study["tasks"].append({"name": "md", "command": flaky, "gpus_per_rank": 1, "pool": "sim"})
    product.run(study, "--incremental", status=1)
    Path("mended").touch()
    ensemble("resume", "last", "--retry-failed")

    found = product.inspect()
    pool_of = {job["id"]: job["pool"] for job in found["jobs"]}
    pools = {task["path"].rpartition("/")[2]: pool_of[task["job"]] for task in found["tasks"]}
    assert pools == {"wait": "post", "late": "post", "md": "sim"}
    assert list(pool_of.values()) == ["post", "sim", "sim"]

    study["tasks"][0]["pool"] = "sim"
    assert "0 of 3 tasks will run" in product.run(study, "--incremental").stderr
    wait_for(lambda: not bed.jobs(), "an empty queue")


TWO_RUNS = """
    import time
    from ensemble import AppManager, Pipeline, Stage, Task
    from ensemble.session.directory import Session
    from ensemble.views.observer import Observer

    manager = AppManager(pools={"a": {}}, autoterminate=False, idle_timeout=0.01, resume=RESUME)
    for name in "pq":
        manager.workflow = [Pipeline(name, Stage(tasks=Task(command=f"echo {name} >>{__file__}.ran")))]
        manager.run()
        while not RESUME and name == "p" and not Observer(Session(manager.session)).state.ended:
            time.sleep(0.05)
    manager.terminate()
"""


def test_a_script_is_resumed_whose_second_run_came_before_the_job_for_it():
    for resume in (None, "last"):
        product.script(TWO_RUNS.replace("RESUME", repr(resume)))
    assert Path("script.py.ran").read_text() == "p\nq\n"
