"""Sessions that are taken up again: by the user, by a script, and by themselves."""

import os
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest

from ensemble import AppManager, Pipeline, Stage, Task
from tests.support import journals, product
from tests.support.waiting import until, wait_for


def logged(name, then=":", **fields):
    return {"name": name, "command": f"echo {name} >>{Path.cwd()}/log; {then}", **fields}


def gated(name, **fields):
    """It waits until the test has made the file `go`."""
    return logged(name, f"echo >{Path.cwd()}/waiting; {until('go')}", **fields)


def log():
    return Counter(Path("log").read_text().split())


def chain(*tasks, **top):
    return {**top, "stages": [{"tasks": [task]} for task in tasks]}


def kill_pilot():
    product.pilot().kill()
    wait_for(lambda: product.inspect()["state"] != "RUNNING", "the pilot to show as dead")


@pytest.mark.parametrize("victims", ["client", "pilot", "client pilot"])
def test_after_a_kill_nothing_done_runs_again_and_nothing_is_lost(victims):
    client = product.start(
        *product.COMMAND, "run", product.write(chain(logged("a"), gated("b"), logged("c")))
    )
    product.wait_for_file("waiting")
    if "client" in victims:
        client.kill()
    if "pilot" in victims:
        kill_pilot()
        assert product.inspect()["cause"]["kind"] == "pilot"
    product.finish(client, status=None)
    Path("waiting").unlink()
    second = product.start(*product.COMMAND, "resume", "last")
    if "pilot" in victims:
        product.wait_for_file("waiting")
    Path("go").touch()
    assert product.finish(second).stdout.startswith("DONE: 3 of 3")
    assert log() == {"a": 1, "b": 1 + ("pilot" in victims), "c": 1}
    assert "Nothing is left" in product.ensemble("resume", "last").stderr


def test_of_several_resumes_at_once_one_wins():
    product.run(chain(gated("a")), "--detach")
    product.wait_for_file("waiting")
    product.ensemble("cancel", "last")
    clients = [product.start(*product.COMMAND, "resume", "last") for _ in range(4)]
    wait_for(lambda: sum(client.poll() is not None for client in clients) == 3, "three to give up")
    Path("go").touch()
    ends = sorted((product.finish(client, None) for client in clients), key=lambda end: end.returncode)
    assert [end.returncode for end in ends] == [0, 2, 2, 2]
    assert all("another client attends to it" in end.stderr for end in ends[1:])
    assert log() == {"a": 2}


def test_retry_failed_and_update():
    def document(command, **resource):
        stages = [
            [logged("fine"), logged("typo", command), logged("flaky", f"test -e {Path.cwd()}/go")],
            [logged("last")],
        ]
        return {
            "resource": {"resource": "local.localhost", **resource},
            "stages": [{"tasks": s} for s in stages],
        }

    product.run(document("ehco"), status=1)
    assert "--retry-failed" in product.ensemble("resume", "last", status=1).stderr
    assert log() == {"fine": 1, "typo": 1, "flaky": 1}

    renamed = document("echo")
    renamed["stages"][1]["tasks"][0]["name"] = "other"
    refusal = product.ensemble("resume", "last", "--update", product.write(renamed), status=2).stderr
    assert "run.yaml:" in refusal and "/other stands where" in refusal

    product.ensemble(
        "resume", "last", "--update", product.write(document("echo $ENSEMBLE_DEADLINE", walltime=5)), status=1
    )
    assert log() == {"fine": 1, "typo": 2, "flaky": 1}
    assert product.output(product.tasks()["typo"]).strip().isdecimal()

    Path("go").touch()
    product.ensemble("resume", "last", "--retry-failed")
    assert log() == {"fine": 1, "typo": 2, "flaky": 2, "last": 1}
    assert "ehco" in Path(product.tasks()["typo"]["stderr"] + ".attempt-1").read_text()


def test_repaired_files_are_staged_again_but_a_checkpoint_is_kept():
    Path("shared").write_text("bad")
    Path("upload").write_text("bad")
    Path("state").write_text("start\n")
    picky = logged("picky", "grep good upload && grep good ../shared", upload_input_data="upload")
    long = gated("long", upload_input_data="state", pre_exec="echo more >>state")
    product.run(
        {
            "shared_data": "shared",
            "resource": {"resource": "local.localhost", "cpus": 2},
            "tasks": [picky, long],
        },
        "--detach",
    )
    product.wait_for_file("waiting")
    wait_for(lambda: product.tasks()["picky"]["state"] == "FAILED", "the failure")
    product.ensemble("cancel", "last")
    for name in ("shared", "upload", "go"):
        Path(name).write_text("good")
    product.ensemble("resume", "last", "--retry-failed")
    assert Path(product.tasks()["long"]["sandbox"], "state").read_text() == "start\nmore\nmore\n"


SCRIPT = """
    import os, pathlib, sys
    from ensemble import AppManager, Pipeline, Stage, Task

    here, total = os.getcwd(), 0

    def grow(pipeline):
        step = len(pipeline.stages) + 1
        task = Task(name=f"{pipeline.name}{step}", executable=f"echo {pipeline.name}{step} >>{here}/log; echo {step}")
        pipeline.add_stages(Stage(tasks=task, post_exec=lambda: look(pipeline, task)))

    def look(pipeline, task):
        global total
        if task.name == "b2" and len(sys.argv) == 1:
            os.kill(os.getpid(), 9)
        total += int(pathlib.Path(task.path, f"{task.uid}.out").read_text())
        if len(pipeline.stages) < 4:
            grow(pipeline)

    manager = AppManager(resume=sys.argv[1] if sys.argv[1:] else None, autoterminate=False)
    for batch in ("x", "ab"):
        pipelines = [Pipeline(name) for name in batch]
        for pipeline in pipelines:
            grow(pipeline)
        manager.workflow = pipelines
        manager.run()
    manager.terminate()
    print(total, {pipeline.state for pipeline in pipelines})
"""


def test_a_script_is_replayed_through_its_callbacks_and_batches():
    product.script(SCRIPT, status=-signal.SIGKILL)
    wait_for(lambda: product.inspect()["state"] == "CANCELED", "the pilot to give up")
    assert "only it can run the callbacks" in product.inspect()["cause"]["message"]
    assert "AppManager(resume=" in product.ensemble("resume", "last", status=2).stderr

    product.write(SCRIPT.replace('"ab"', '"ac"'), "other.py")
    refusal = product.finish(product.start(sys.executable, "other.py", "last"), status=2).stderr
    assert "the script has 'c' where the session has 'b'" in refusal

    for _ in range(2):
        assert product.finish(product.start(sys.executable, "script.py", "last")).stdout == "30 {'DONE'}\n"
        assert log() == {f"{name}{step}": 1 for name in "xab" for step in range(1, 5)}


@pytest.mark.parametrize("objects", ["same", "new", "none"])
def test_a_notebook_resumes_in_the_same_process(objects):
    def build():
        first, second = (
            Task(logged(name, then)) for name, then in (("a", "touch x"), ("b", f"test -e {Path.cwd()}/go"))
        )
        stage = Stage(tasks=first)
        pipeline = Pipeline(stages=[stage, Stage(tasks=second), Stage(tasks=Task(logged("c")))])
        second.copy_input_data = f"$Pipeline_{pipeline.uid}_Stage_{stage.uid}_Task_{first.uid}/x"
        return pipeline

    manager = AppManager(on_failure="stop_pipeline")
    manager.workflow = [pipeline := build()]
    manager.run()
    Path("go").touch()
    again = AppManager(resume=manager.session, retry_failed=True, on_failure="stop_pipeline")
    if objects != "none":
        again.workflow = [pipeline := build() if objects == "new" else pipeline]
    again.run()
    assert (log(), product.inspect()["state"]) == ({"a": 1, "b": 2, "c": 1}, "DONE")
    if objects != "none":
        assert {part.state for stage in pipeline.stages for part in (pipeline, stage, *stage.tasks)} == {
            "DONE"
        }


@pytest.mark.parametrize("harm", ["digit", "cut", "header", "marker"])
def test_damage_is_reported_and_salvaged_and_the_original_is_kept(harm):
    product.run(chain(logged("a"), logged("b")))
    segment = journals.segments()[-1]
    whole = segment.read_bytes()
    if harm == "digit":
        _, batch = journals.damage_last("TaskEnded")
        for command in ("inspect", "resume"):
            error = product.ensemble(command, "last", status=2).stderr
            assert f"at byte {batch}" in error and "--salvage" in error
    elif harm == "cut":
        segment.write_bytes(whole[: whole.rindex(b'{"record":"TaskEnded"') + 9])
    elif harm == "header":
        segment.write_bytes(b"\0" + whole[1:])
    else:
        shutil.rmtree(segment.with_name("committed"))
    damaged = segment.read_bytes()
    product.ensemble("resume", "last", "--salvage")
    assert log() == {"header": {"a": 2, "b": 2}, "marker": {"a": 1, "b": 1}}.get(harm, {"a": 1, "b": 2})
    assert (product.inspect()["state"], segment.read_bytes()) == ("DONE", damaged)


def test_the_session_is_private():
    previous = os.umask(0)
    try:
        product.run(chain(logged("a")))
    finally:
        os.umask(previous)
    assert Path(product.inspect()["directory"]).stat().st_mode & 0o077 == 0


def test_a_closed_terminal_costs_nothing():
    client = product.start(*product.COMMAND, "run", product.write(chain(gated("a"), logged("b"))))
    product.wait_for_file("waiting")
    os.killpg(client.pid, signal.SIGHUP)
    product.finish(client, status=None)
    Path("go").touch()
    wait_for(lambda: product.inspect()["state"] == "DONE", "the run to finish by itself")


def test_a_real_time_limit_leads_to_a_smaller_job_without_a_client(slurm):
    """The one test that waits for Slurm's shortest limit."""
    first = '[ "$SLURM_JOB_NUM_NODES" = 1 ]'
    saves = logged("saves", f"{first} || bash -c 'trap \"echo saved >state; exit 1\" USR1; sleep 600 & wait'")
    tasks = [
        logged("quick", ranks=2, ranks_per_node=1),
        logged("long", f"{first} || sleep 600"),
        saves | {"checkpoint_signal": "USR1", "checkpoint_before": 30},
    ]
    pipelines = [{"tasks": tasks}, chain(logged("wait", "sleep 20"), logged("late", duration=35))]
    resource = {"resource": "generic.slurm", "nodes": 3, "walltime": 1}
    product.run({"resource": resource, "max_allocations": 2, "pipelines": pipelines}, "--detach")
    wait_for(lambda: Path("log").exists() and log()["late"], "the second job", seconds=150)
    wait_for(lambda: product.inspect()["state"] == "DONE", "its end")
    assert log() == {"quick": 2, "long": 2, "saves": 2, "wait": 1, "late": 1}
    assert Path(product.tasks()["saves"]["sandbox"], "state").read_text() == "saved\n"
    assert any("job 2 of 2, on 1 node" in warning for warning in product.inspect()["warnings"])


def test_a_client_follows_from_job_to_job_and_stops_at_max_allocations(slurm):
    # The task stands in for the batch system's warning that time is up.
    (warn := Path("warn.py")).write_text(
        "import os, psutil, signal\n"
        "for p in psutil.process_iter(['cmdline']):\n"
        "    if (p.info['cmdline'] or [])[-3:-1] == ['pilot', os.environ['RP_SESSION_SANDBOX']]:\n"
        "        p.send_signal(signal.SIGUSR2)\n"
    )
    task = logged("a", f"{sys.executable} {warn.absolute()}; sleep 600")
    resource = {"resource": "generic.slurm", "nodes": 1, "walltime": 5}
    done = product.run({"resource": resource, "max_allocations": 2, "tasks": [task]}, status=1)
    assert (done.stderr.count("Submitted Slurm job"), log()) == (2, {"a": 2})
    assert product.tasks()["a"]["cause"]["kind"] == "walltime"
    assert "ensemble resume" in done.stdout
    assert len({job["id"] for job in product.inspect()["jobs"]}) == 2


def test_a_job_that_cannot_finish_its_task_is_given_back():
    tasks = chain(
        logged("a", "sleep 3"),
        logged("b", duration=58),
        resource={"resource": "local.localhost", "walltime": 1},
    )
    assert "too little of the walltime is left for 1 task" in product.run(tasks, status=1).stdout
    product.ensemble(
        "resume",
        "last",
        "--update",
        product.write(tasks | {"resource": {"resource": "local.localhost", "walltime": 2}}),
    )
    assert log() == {"a": 1, "b": 1}


def test_results_that_a_repair_leaves_stale_are_named():
    def document(step):
        first = [
            {"name": "kept", "command": f"echo {step}"},
            {"name": "broken", "command": f"test {step} = 2"},
        ]
        stages = [{"name": "a", "tasks": first}, {"name": "b", "tasks": [{"name": "sum", "command": "true"}]}]
        return {"on_failure": "continue", "stages": stages}

    assert "--retry-failed, with --update FILE" in product.run(document(1), status=1).stdout
    said = product.ensemble("resume", "last", "--update", product.write(document(2))).stderr
    assert "1 task, such as pipeline.0000/a/kept, changed after being done" in said
    assert "a/broken runs again. Tasks after it that are done, such as pipeline.0000/b/sum" in said


@pytest.mark.parametrize("at_once", [True, False])
def test_an_update_brings_new_shared_data(at_once):
    Path("table").write_text("older than the session")
    document = {"tasks": [{"name": "reader", "command": "cat ../table"}]}
    product.run(document, status=1)
    absent = product.write(document | {"shared_data": "tabel"})
    assert "Did you mean" in product.ensemble("resume", "last", "--update", absent, status=2).stderr
    update = ["--update", product.write(document | {"shared_data": "table"})]
    if not at_once:
        product.ensemble("resume", "last", *update, status=1)
    product.ensemble("resume", "last", "--retry-failed", *(update if at_once else []))
    assert product.output(product.tasks()["reader"]) == "older than the session"


def test_an_update_of_a_finished_session_warns_of_changes_and_fetches_new_outputs():
    product.run({"tasks": [{"name": "a", "command": "echo 1 > ../result"}]})
    changed = {"outputs": "result", "tasks": [{"name": "a", "command": "echo 2 > ../result"}]}
    said = product.ensemble("resume", "last", "--update", product.write(changed)).stderr
    assert "warning: 1 task, such as" in said and "changed after being done" in said
    assert Path("result").read_text() == "1\n"


def test_an_executors_session_is_not_resumed():
    done = product.script("from ensemble import Executor\nwith Executor() as pool: pool.submit(int, 'x')")
    assert "resume" not in done.stderr + product.ensemble("inspect", "last").stdout
    assert "an Executor's session" in product.ensemble("resume", "last", "--retry-failed", status=2).stderr
