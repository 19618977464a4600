"""Callbacks, suspension, and several runs on one allocation."""

import os
import signal
import sys
import threading
from pathlib import Path

import pytest

from ensemble import AppManager, Pipeline, Stage, Task
from ensemble.exceptions import EnTKError
from tests.support import product
from tests.support.waiting import until, wait_for


def stage(name, command=":", then=None, **fields):
    return Stage(name, Task(name=f"{name}-task", executable=command, **fields), then)


def manage(*pipelines, resource=None, **options):
    manager = AppManager(**options)
    manager.resource_desc = resource or {"resource": "local.localhost", "cpus": 4}
    manager.workflow = list(pipelines)
    return manager


def output(stage):
    (task,) = stage.tasks
    return Path(task.path, f"{task.uid}.out").read_text().strip()


def test_a_callback_adds_changes_and_reorders():
    seen = []

    def first():
        seen.append((pipeline.current_stage, one.state, output(one)))
        next(iter(two.tasks)).arguments.append("changed")
        two.add_tasks(Task(name="extra", executable=":"))
        pipeline.stages[1:] = [three, two]

    def last():
        pipeline.stages.append(stage("direct", then=lambda: pipeline.add_stages(stage("added"))))
        manager.workflow.append(Pipeline("late", stage("only", "echo $ENSEMBLE_RANKS", ranks=2)))

    one, two, three = stage("one", "echo 1", first), stage("two", "echo", last), stage("three")
    (original,) = two.tasks
    pipeline = Pipeline("p", [one, two, three])
    (manager := manage(pipeline)).run()
    assert seen == [(1, "DONE", "1")]
    tasks = sorted(product.inspect()["tasks"], key=lambda task: task["started"])
    order = [task["path"].split("/")[1] for task in tasks if task["path"].startswith("p/")]
    assert order == ["one", "three", "two", "two", "direct", "added"]
    assert Path(original.path, f"{original.uid}.out").read_text() == "changed\n"
    assert output(manager.workflow[1].stages[0]) == "2\n2"
    assert (pipeline.state_history, pipeline.current_stage) == (["DESCRIBED", "SCHEDULING", "DONE"], 5)


def test_a_slow_callback_holds_only_its_own_pipeline():
    slow = Pipeline(stages=stage("slow", f"touch {Path.cwd()}/began", lambda: product.wait_for_file("third")))
    chain = [
        stage("a", until("began") + "; sleep 0.3"),
        stage("b"),
        stage("c", f"echo 3 >{Path.cwd()}/third"),
    ]
    manage(slow, Pipeline(stages=chain)).run()
    assert product.inspect()["state"] == "DONE"


def test_a_callback_that_raises_fails_only_its_pipeline(capsys):
    def analyse():
        return 1 / 0

    bad, good = (
        Pipeline("bad", [stage("a", then=analyse), stage("b")]),
        Pipeline("good", stage("c", then=lambda: True)),
    )
    manage(bad, good).run()
    assert (bad.state, bad.stages[1].state, good.state) == ("FAILED", "CANCELED", "DONE")
    for text in (capsys.readouterr().err, product.ensemble("inspect", "last").stdout):
        assert "the callback of bad/a raised ZeroDivisionError" in text and "return 1 / 0" in text
    assert product.inspect()["state"] == "FAILED"
    assert product.tasks()["b-task"]["cause"]["kind"] == "skipped"


def test_additions_are_validated():
    changes = {
        "no tasks": lambda p: p.add_stages(Stage("empty")),
        "no command": lambda p: p.add_stages(Stage(tasks=Task())),
        "run already": lambda p: p.add_stages(p.stages[0]),
        "it has begun": lambda p: p.stages[0].add_tasks(Task(executable=":")),
        "its stage has begun": lambda p: p.stages[0].tasks.add(Task(executable=":")),
        "needs 9 CPUs": lambda p: p.add_stages(stage("wide", threads_per_rank=9)),
        "names no task": lambda p: p.add_stages(stage("r", copy_input_data="$Pipeline_x_Stage_y_Task_z/f")),
        "has no stages": lambda p: manager.workflow.append(Pipeline()),
        "SystemExit": lambda p: sys.exit(3),
    }
    pipelines = [Pipeline(words) for words in changes]
    for pipeline in pipelines:
        pipeline.add_stages(stage("first", then=lambda p=pipeline: changes[p.name](p)))
    (manager := manage(*pipelines)).run()
    failed = {each["path"]: each["message"] for each in product.inspect()["failed_pipelines"]}
    assert failed.keys() == changes.keys()
    for words, message in failed.items():
        assert words in message.replace(f"{words}/", "").replace(f"to {words} ", "").replace(f"'{words}'", "")
    assert {pipeline.state for pipeline in pipelines} == {"FAILED"}


def test_suspend_and_resume_with_or_without_the_returned_uid():
    def wake():
        for sleeper in sleepers:
            sleeper.add_stages(stage("after", "echo awake"))
            sleeper.resume()
        return [sleepers[0].uid]

    def doze(pipeline):
        pipeline.suspend()
        Path(pipeline.name).touch()

    sleepers = [Pipeline("a"), Pipeline("b")]
    for sleeper in sleepers:
        sleeper.add_stages(stage("before", then=lambda p=sleeper: doze(p)))
    manage(*sleepers, Pipeline("waker", stage("wait", f"{until('a')}; {until('b')}", wake))).run()
    for sleeper in sleepers:
        assert output(sleeper.stages[1]) == "awake"
        assert sleeper.state_history == ["DESCRIBED", "SCHEDULING", "SUSPENDED", "SCHEDULING", "DONE"]
        with pytest.raises(EnTKError, match="not suspended"):
            sleeper.resume()


def test_a_pipeline_that_is_suspended_in_mid_stage_closes_it_and_waits():
    def hold():
        other.suspend()
        driver.add_stages(stage("go", f"touch {Path.cwd()}/go; {until('closed')}", wake))

    def wake():
        seen.extend(each.state for each in other.stages)
        other.resume()

    seen = []
    other = Pipeline("other", [stage("long", until("go"), Path("closed").touch), stage("next")])
    driver = Pipeline("driver", stage("short", then=hold))
    manage(other, driver).run()
    assert (seen, other.stages[1].state) == (["DONE", "DESCRIBED"], "DONE")


def test_when_all_are_suspended_the_run_says_so_and_ends():
    pipeline = Pipeline("stuck")
    pipeline.add_stages([stage("a", then=pipeline.suspend), stage("b")])
    with pytest.raises(EnTKError, match=r"every pipeline that is left is suspended \(stuck\)"):
        manage(pipeline, autoterminate=False).run()
    assert (pipeline.state, product.inspect()["state"]) == ("CANCELED", "FAILED")
    assert not product.processes()


def test_further_runs_share_the_allocation_and_a_mistake_does_not_cost_it(slurm):
    first = Pipeline("one", stage("s", "echo $SLURM_JOB_ID | tee job"))
    manager = manage(
        first, resource={"resource": "generic.slurm", "nodes": 1, "walltime": 5}, autoterminate=False
    )
    manager.run()
    manager.workflow = [Pipeline(stages=stage("wide", ranks=40))]
    with pytest.raises(EnTKError, match="need 3 nodes"):
        manager.run()
    second = stage(
        "t", "cat job; echo $SLURM_JOB_ID", copy_input_data="$Pipeline_one_Stage_s_Task_s-task/job"
    )
    manager.workflow = [Pipeline("two", second)]
    manager.run()
    assert output(second).split() == slurm.jobs("RUNNING") * 2
    manager.terminate()
    manager.terminate()
    assert product.inspect()["state"] == "DONE"
    wait_for(lambda: not slurm.jobs("RUNNING"), "the job's end")


def test_an_idle_allocation_is_given_back_and_the_next_run_gets_another():
    manager = manage(
        Pipeline(stages=stage("a", "echo kept >$SHARED/x")), autoterminate=False, idle_timeout=0.2
    )
    manager.run()
    wait_for(lambda: product.inspect()["state"] == "DONE", "the allocation's end")
    manager.workflow = [Pipeline(stages=(second := stage("b", "cat $SHARED/x")))]
    manager.run()
    manager.terminate()
    assert output(second) == "kept"
    assert [task["attempts"] for task in product.inspect()["tasks"]] == [1, 1]


def test_after_terminate_a_run_starts_a_new_session():
    manager = manage(Pipeline(stages=stage("a")))
    manager.run()
    first, manager.workflow = manager.session, [Pipeline(stages=(second := stage("b")))]
    manager.run()
    assert (second.state, manager.session == first) == ("DONE", False)


@pytest.mark.parametrize("ending", ["pass", "raise ValueError", "os.kill(os.getpid(), 9)"])
def test_a_script_that_ends_without_terminate_gives_the_allocation_back(ending):
    text = f"""
        import os
        from ensemble import *
        manager = AppManager(autoterminate=False)
        manager.workflow = [Pipeline(stages=Stage(tasks=Task(executable=":")))]
        manager.run()
        {ending}
    """
    product.script(text, status=None)
    wait_for(lambda: not product.processes(), "the pilot's end")
    assert product.inspect()["state"] == "DONE"


def test_managers_run_side_by_side_in_threads_and_one_can_be_ended_from_outside():
    waits = manage(Pipeline(stages=stage("a", f"echo >{Path.cwd()}/began; sleep 600")), name="waits")
    works = manage(Pipeline(stages=stage("b", until("began"), lambda: None)), name="works")
    threads = [threading.Thread(target=manager.run) for manager in (waits, works)]
    for thread in threads:
        thread.start()
    threads[1].join()
    waits.terminate()
    threads[0].join()
    assert [product.inspect(name)["state"] for name in ("waits", "works")] == ["CANCELED", "DONE"]


def test_a_run_works_inside_a_notebook_s_event_loop():
    import asyncio

    async def cell():
        manage(pipeline).run()

    pipeline = Pipeline(stages=stage("a", then=lambda: None))
    asyncio.run(cell())
    assert pipeline.state == "DONE"


def test_ctrl_c_reaches_into_a_callback():
    text = """
        import pathlib, time
        from ensemble import *
        def think():
            pathlib.Path("thinking").write_text("yes")
            time.sleep(600)
        manager = AppManager()
        manager.workflow = [Pipeline(stages=Stage(tasks=Task(executable=":"), post_exec=think))]
        manager.run()
    """
    client = product.start(sys.executable, product.write(text, "script.py"))
    product.wait_for_file("thinking")
    os.kill(client.pid, signal.SIGINT)
    assert "Traceback" not in product.finish(client, status=130).stderr
    assert product.inspect()["state"] == "CANCELED"


def test_services_run_first_keep_their_cores_and_end_with_the_run():
    service = Task(executable="echo $ENSEMBLE_CPUS", arguments=[">$SHARED/up;", "sleep 600"])
    users = [Task(executable="until [ -s $SHARED/up ]; do sleep 0.05; done") for _ in range(3)]
    manager = manage(Pipeline(stages=Stage(tasks=users)), resource={"resource": "local.localhost", "cpus": 2})
    manager.services = service
    manager.run()
    served, *others = product.inspect()["tasks"]
    assert (product.inspect()["state"], service.state) == ("DONE", "DESCRIBED")
    assert all(task["ranks"] != served["ranks"] and task["started"] >= served["started"] for task in others)
    assert not product.processes()

    manager = manage(Pipeline(stages=stage("a")), resource={"resource": "local.localhost", "cpus": 1})
    manager.services = [Task(executable="sleep 600")]
    with pytest.raises(EnTKError, match="does not fit beside the services"):
        manager.run()


def test_colocate_and_exclusive(slurm):
    def task(name, **fields):
        return Task(name=name, executable=":", **fields)

    spread = [task(f"x{i}", tags={"colocate": f"label{i}", "exclusive": True}) for i in range(3)]
    spread += [task("alone", tags={"exclusive": True}), task("same-stage", tags={"colocate": spread[2].uid})]
    later = [
        task("by-label", tags={"colocate": "label1"}),
        task("by-uid", tags={"colocate": spread[3].uid}),
        task("by-name", tags={"colocate": "x2"}),
        task("old", tag="x1"),
    ]
    pipeline = Pipeline("p", [Stage(tasks=spread), Stage(tasks=later)])
    manage(pipeline, resource={"resource": "generic.slurm", "nodes": 4, "walltime": 5}).run()
    node = {name: task["ranks"][0]["node"] for name, task in product.tasks().items()}
    assert len({node[name] for name in ("x0", "x1", "x2", "alone")}) == 4
    assert node["by-label"] == node["old"] == node["x1"]
    assert (node["by-uid"], node["by-name"], node["same-stage"]) == (node["alone"], node["x2"], node["x2"])
