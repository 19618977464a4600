"""Scripts in EnTK's own words, run unchanged. Each run carries many tasks, and each task one statement."""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import product

PRELUDE = """
import json, os
import radical.pilot as rp
from radical.entk import AppManager, Pipeline, Stage, Task, exceptions, tools

def task(name, executable, **fields):
    return Task({"name": name, "executable": executable, **fields})

def pipeline(name, *stages):
    made = Pipeline()
    made.name = name
    for number, tasks in enumerate(stages):
        stage = Stage()
        stage.name = f"s{number}"
        stage.add_tasks(tasks)
        made.add_stages(stage)
    return made

def report(*pipelines, **more):
    stages = [stage for each in pipelines for stage in each.stages]
    parts = {part.luid: part.as_dict() for part in (*pipelines, *stages)}
    print(json.dumps({t.name: t.as_dict() for stage in stages for t in stage.tasks} | parts | more))
"""


def run(text, status=0, directory=Path(), **variables):
    """What the script has reported, and its stderr."""
    (directory / "script.py").write_text(PRELUDE + textwrap.dedent(text))
    # A fixture of the module runs before the one that hides the caller's own job.
    own = {name: os.environ[name] for name in ("PATH", "HOME", "PYTHONPATH") if name in os.environ}
    own |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", **variables}
    process = product.start(sys.executable, "-m", "ensemble.entk", "script.py", cwd=directory, env=own)
    done = product.finish(process, status)
    assert "Traceback" not in done.stderr, done.stderr
    return json.loads(done.stdout), done.stderr


def read(task, name=None):
    return Path(task["path"], name or f"{task['uid']}.out").read_text()


COMMANDS = r"""
log = lambda word: f"echo {word}${{RP_RANK-}} >> $RP_TASK_SANDBOX/log"
steps = {key: log(key) for key in ("pre_launch", "pre_exec", "post_exec", "post_launch")}
old = {"processes": 2, "process_type": None, "threads_per_process": 1, "thread_type": None}
first = task("first", "echo a > kept; touch $NODE_LFS_PATH/scratch", lfs_per_process=1)
tasks = [
    first,
    task("order", log("command"), cpu_reqs={"cpu_processes": 2}, **steps),
    task("old-order", log("command"), cpu_reqs=old, pre_exec="echo pre >> log", post_exec="echo post >> log"),
    task("fails", "echo out; echo err >&2; exit 3", **steps),
    task("bad-pre", "touch ran", pre_exec=["true", "true; false", "touch ran"]),
    task("bad-post", "true", post_exec="false"),
    task("bad-launch", "touch ran", pre_launch="false"),
    task("one-shell", "./x", pre_exec=["mkdir d\ncd d", "printf 'echo $A $B' > x; chmod +x x", "export B=$A-b"],
         environment={"A": "$RP_TASK_ID"}),
    task("text", "cat /dev/null; echo $HOME > home; :", stdout="sub/named.txt", sandbox="box"),
    task("words", "printf", environment={"V": "v w"},
         arguments=["[%s]", "a b", "", "$V", "$UNSET", "*", "~", "'q'", 'x"\\y', "$(id)", "`id`", "a>b", 5]),
    task("inner", "/bin/sh", arguments=["-c", "for i in 1 2; do echo $i$(echo x); done"]),
    task("redirect", ["echo"], arguments=["a", "|", "tr", "a", "b", ">", "file"]),
    task("per-rank", "echo $RP_RANK $WORD", cpu_reqs={"cpu_processes": 2},
         pre_exec=["WORD=all", {"0": "WORD=zero", "1": ["A=o", "WORD=${A}ne"]}]),
    task("barrier", "cat made", cpu_reqs={"cpu_processes": 3},
         pre_exec=[{"2": "sleep 0.2; echo late > made"}, "rp_sync_ranks ready"]),
    task("variables", "env", cpu_reqs={"cpu_threads": 2, "cpu_thread_type": rp.OpenMP},
         gpu_reqs={"gpu_processes": 0.5, "gpu_process_type": rp.CUDA}),
    task("gpus", "echo $CUDA_VISIBLE_DEVICES", cpu_reqs=old, gpu_reqs=old | {"processes": 1},
         pre_exec="export CUDA_VISIBLE_DEVICES=7"),
    task("shares", "echo $CUDA_VISIBLE_DEVICES", cpu_reqs={"cpu_processes": 4}, gpu_reqs={"gpu_processes": 0.5}),
]
first.annotate(outputs="kept")
later = task("later", "cat", tags={"colocate": first.uid})
later.annotate({first: "kept"})
work = pipeline("p", tasks, later)
later.arguments = [f"$Pipeline_{work.uid}_Stage_{work.stages[0].uid}_Task_{first.uid}/kept",
                   "$Pipeline_p_Stage_s0_Task_first/kept", f"$SHARED/{first.uid}/kept"]
seen = {}
work.stages[0].post_exec = lambda: seen.update(
    states=[work.state, work.stages[0].state, first.state, later.state], stage=work.current_stage)

manager = AppManager(None, "localhost", "5672", "me", "hunter" + "2", None, None, None, True)
manager.resource_desc = {"resource": "local.localhost_anaconda", "walltime": 5, "cpus": 8, "gpus": 2,
                         "schema": "local", "project": "", "num_nodes": 1, "project_id": "x"}
manager.workflow = {work}
returned = manager.run()
report(work, seen=seen, returned=returned, sid=manager.sid, stage=work.current_stage, session=str(manager.session),
       graphs=[tools.get_provenance_graph(work), tools.extract_provenance_graph(f"{manager.sid}/{manager.sid}.json"),
               tools.extract_provenance_graph(manager.session / "session.json")])
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    directory = tmp_path_factory.mktemp("commands")
    (directory / "tmp").mkdir()
    variables = {
        "TMPDIR": str(directory / "tmp"),
        "RADICAL_PILOT_DBURL": "unused",
        "RADICAL_LOG_LVL": "DEBUG",
    }
    report, said = run(COMMANDS, directory=directory, **variables)
    return report | {"said": said, "directory": directory}


def test_a_failed_task_stops_nothing(ran):
    failed = {name for name, part in ran.items() if isinstance(part, dict) and part.get("state") == "FAILED"}
    assert failed == {"fails", "bad-pre", "bad-post", "bad-launch"}
    assert (ran["later"]["state"], ran["returned"], ran["p"]["completed"], ran["stage"]) == (
        "DONE",
        None,
        True,
        2,
    )


def test_histories_and_live_states(ran):
    begun = ["DESCRIBED", "SCHEDULING", "SCHEDULED"]
    assert ran["first"]["state_history"] == [*begun, "SUBMITTING", "DONE"]
    assert ran["fails"]["state_history"] == [*begun, "SUBMITTING", "FAILED"]
    assert ran["p.s0"]["state_history"] == [*begun, "DONE"]
    assert ran["p"]["state_history"] == ["DESCRIBED", "SCHEDULING", "DONE"]
    assert ran["seen"] == {"states": ["SCHEDULING", "DONE", "DONE", "DESCRIBED"], "stage": 1}


def test_results_are_on_the_scripts_own_tasks(ran):
    first, fails = ran["first"], ran["fails"]
    assert (first["exit_code"], first["exception"], first["exception_detail"]) == (0, None, None)
    assert (fails["exit_code"], fails["exception_detail"]) == (3, "exit code: 3") and "3" in fails[
        "exception"
    ]
    assert (first["path"], first["rts_uid"]) == (f"{ran['session']}/sandbox/{first['uid']}", first["uid"])
    assert read(fails) == "out\n" and read(fails, f"{fails['uid']}.err").startswith("err\n")


def test_the_order_of_the_steps(ran):
    first, *ranks, last = read(ran["order"], "log").split()
    assert (first, last, len(ranks)) == ("pre_launch", "post_launch", 6)
    for rank in "01":
        assert [word[:-1] for word in ranks if word[-1] == rank] == ["pre_exec", "command", "post_exec"]
    first, *ranks, last = read(ran["old-order"], "log").split()
    assert (first, sorted(ranks), last) == ("pre", ["command0", "command1"], "post")


def test_what_runs_after_a_failure(ran):
    assert read(ran["fails"], "log").split() == ["pre_launch", "pre_exec0", "post_exec0", "post_launch"]
    assert not any(Path(ran[name]["path"], "ran").exists() for name in ("bad-pre", "bad-launch"))


def test_entries_and_the_executable_are_shell_text(ran):
    uid = ran["one-shell"]["uid"]
    assert read(ran["one-shell"]) == f"{uid} {uid}-b\n"
    assert ran["text"]["path"] == f"{ran['session']}/sandbox/box"
    assert (read(ran["text"], "home"), read(ran["text"], "sub/named.txt")) == (os.environ["HOME"] + "\n", "")


def test_arguments(ran):
    assert read(ran["words"]) == """[a b][][v w][$UNSET][*][~]['q'][x"\\y][$(id)][`id`][a>b][5]"""
    assert read(ran["inner"]) == "1x\n2x\n"
    assert read(ran["redirect"], "file") == "b\n"
    assert read(ran["later"]) == "a\n" * 3


def test_ranks_have_entries_of_their_own_and_a_barrier(ran):
    assert sorted(read(ran["per-rank"]).splitlines()) == ["0 zero", "1 one"]
    assert read(ran["barrier"]) == "late\n" * 3


def test_variables(ran):
    task, session = ran["variables"], ran["session"]
    found = dict(line.partition("=")[::2] for line in read(task).splitlines())
    name = f"{task['uid']},variables,{ran['p.s0']['uid']},s0,{ran['p']['uid']},p"
    expected = {
        **dict.fromkeys(("RP_TASK_ID", "RP_UNIT_ID"), task["uid"]),
        **dict.fromkeys(("RP_TASK_NAME", "RP_UNIT_NAME"), name),
        **dict.fromkeys(("RP_PILOT_SANDBOX", "RP_PILOT_STAGING"), f"{session}/sandbox"),
        **dict.fromkeys(("RP_TMP", "NODE_LFS_PATH"), str(ran["directory"] / "tmp")),
        **dict.fromkeys(("RP_CORES_PER_RANK", "OMP_NUM_THREADS"), "2"),
        "RP_TASK_SANDBOX": task["path"],
        "RP_SESSION_SANDBOX": session,
        "RP_RESOURCE_SANDBOX": str(Path(session).parent),
        "RP_SESSION_ID": ran["sid"],
        "RP_PILOT_ID": "pilot.0000",
        "RP_RESOURCE": "local.localhost",
        "RP_GPUS_PER_RANK": "0.5",
        "RP_RANK": "0",
        "RP_RANKS": "1",
    }
    assert {key: found.get(key) for key in expected} == expected
    assert "PYTHONPATH" not in found or "_path" not in found["PYTHONPATH"]
    assert (ran["directory"] / "tmp/scratch").exists()


def test_gpus_are_counted_for_each_rank(ran):
    assert sorted(read(ran["gpus"]).split()) == ["0", "1"]
    assert sorted(read(ran["shares"]).split()) == ["0", "0", "1", "1"]


def test_what_is_not_used_is_said_once_and_a_password_is_nowhere(ran):
    assert ran["said"].count("no server is needed") == ran["said"].count("resource_desc:") == 1
    assert "'num_nodes'. Did you mean 'nodes'?" in ran["said"]
    stored = [file.read_bytes() for file in ran["directory"].rglob("*") if file.is_file()]
    assert not any(b"hunter2" in text for text in (ran["said"].encode(), *stored))


def test_the_workflow_and_its_provenance_are_written(ran):
    written = json.loads((ran["directory"] / ran["sid"] / "entk_workflow.json").read_text())
    assert written["workflows"][0]["pipes"][0]["stages"][1]["tasks"] == [ran["later"]]
    live, *stored = ran["graphs"]
    assert stored == [live, live]
    assert live[ran["p"]["uid"]][ran["p.s1"]["uid"]][ran["later"]["uid"]]["depends_on"] == [
        ran["first"]["uid"]
    ]


def test_a_fatal_error_ends_everything():
    report, _ = run("""
        doomed = pipeline("doomed", task("fatal", "false", error_is_fatal="yes"), task("never", "true"))
        other = pipeline("other", task("long", "sleep 100"))
        called = []
        doomed.stages[0].post_exec = lambda: called.append(True)
        manager = AppManager()
        manager.resource_desc = {"resource": "local.localhost", "walltime": 5, "cpus": 2}
        manager.workflow = [doomed, other]
        try:
            manager.run()
        except exceptions.EnTKError as error:
            report(doomed, other, called=called, error=str(error))
    """)
    assert [report[name]["state"] for name in ("fatal", "doomed.s0", "doomed")] == ["FAILED"] * 3
    assert [report[name]["state"] for name in ("never", "long", "other")] == ["CANCELED"] * 3
    assert report["called"] == [] and "doomed/s0/fatal" in report["error"]
    assert product.processes() == []


def test_a_subclass_resubmits_failed_tasks_a_few_times():
    report, _ = run("""
        import threading
        calls = []

        class Exchange(AppManager):
            def __init__(self):
                self._lock, self._log, self._resource = threading.Lock(), "log", "resource"
                super().__init__(resubmit_failed=True, port=5672)
                self._uid, self._prof, self._workload = "rx.0000", None, {}

            def run(self):
                calls.append("run")
                with self._lock:
                    super().run()

            def terminate(self):
                calls.append("terminate")
                self.resource_terminate()

        work = pipeline("p", [
            task("flaky", "echo >> tries; test $(wc -l < tries) = 2", retry_pause=0),
            task("hopeless", "echo >> tries; false", retry_pause=0),
            task("once", "echo >> tries; false", retries=0),
        ])
        manager = Exchange()
        manager.workflow = [work]
        manager.run()
        report(work, calls=calls, own=[manager._log, manager._resource, manager._uid])
    """)
    outcomes = [(report[n]["state"], len(read(report[n], "tries"))) for n in ("flaky", "hopeless", "once")]
    assert outcomes == [("DONE", 2), ("FAILED", 4), ("FAILED", 1)]
    assert (report["calls"], report["own"]) == (["run", "terminate"], ["log", "resource", "rx.0000"])


def test_the_mock_runs_nothing():
    report, _ = run("""
        huge = task("huge", f"touch {os.getcwd()}/ran", cpu_reqs={"cpu_processes": 5000}, upload_input_data="absent")
        work = pipeline("p", huge)
        work.stages[0].post_exec = lambda: work.add_stages(Stage(tasks=task("added", "false")))
        manager = AppManager(rts="mock")
        manager.resource_desc = {"resource": "xsede.comet", "walltime": 5, "cpus": 100000}
        manager.shared_data = ["absent"]
        manager.workflow = [work]
        manager.run()
        report(work)
    """)
    assert [report[name]["state"] for name in ("huge", "added", "p")] == ["DONE"] * 3
    assert not Path("ran").exists()


def test_a_task_that_cannot_fit_is_refused_before_anything_runs():
    report, _ = run("""
        work = pipeline("p", task("small", "true"), task("wide", "true", cpu_reqs={"cpu_threads": 4}))
        manager = AppManager()
        manager.resource_desc = {"resource": "local.localhost", "walltime": 5, "cpus": 1}
        manager.workflow = [work]
        try:
            manager.run()
        except exceptions.EnTKError as error:
            report(work, error=str(error))
    """)
    assert "p/s1/wide" in report["error"] and "cpus" in report["error"]
    assert report["small"]["state"] == "DESCRIBED" and not Path("sessions").exists()


def test_a_script_for_summit_can_be_planned():
    script = """
        solver = task("solver", ["./bin/solver"], cpu_reqs={"processes": 12, "process_type": "MPI",
                      "threads_per_process": 4, "thread_type": "OpenMP"}, gpu_reqs={"processes": 1})
        manager = AppManager(hostname="localhost", port=5672)
        manager.resource_desc = {"resource": "ornl.summit", "project": "GEO111", "walltime": 30, "cpus": 169,
                                 "gpus": 6, "schema": "local"}
        manager.workflow = [pipeline("p", solver)]
        manager.run()
    """
    Path("script.py").write_text(PRELUDE + textwrap.dedent(script))
    plan = json.loads(product.ensemble("plan", "script.py", "--json").stdout)
    ranks = plan["tasks"][0]["ranks"]
    assert (plan["nodes"], len({(rank["node"], *rank["gpus"]) for rank in ranks})) == (2, 12)
    assert {len(rank["cpus"]) for rank in ranks} == {4}
