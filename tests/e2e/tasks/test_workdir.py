"""`workdir` with every kind of start."""

import os
from pathlib import Path

from ensemble import AppManager, Executor, Pipeline, Stage, Task
from tests.support import product


def test_commands_and_steps_run_in_the_workdir_and_leave_their_logs_in_the_sandbox():
    Path("my study").mkdir()
    steps = dict.fromkeys(("pre_launch", "pre_exec", "post_exec", "post_launch"), "pwd")
    pwd = {"command": "realpath ."}
    tasks = {
        "direct": pwd,
        "wrapper": {"command": "pwd && cat {{here}}/empty"},
        "logged": {"command": "touch logged", "sandbox": False},
        "launched": pwd | steps | {"ranks": 2},
        "once": pwd | steps | {"ranks": 2, "exec_scope": "task"},
    }
    document = {
        "resource": {"resource": "local.localhost", "share_cores": True},
        "tasks": [{"name": name, "workdir": f"new/{name}"} | fields for name, fields in tasks.items()],
    }
    Path("my study/empty").touch()
    product.ensemble("run", product.write(document, "my study/run.yaml"))
    ended, top = product.tasks(), Path("my study/new").absolute()
    for name, times in {"direct": 1, "wrapper": 1, "launched": 8, "once": 6}.items():
        assert product.output(ended[name]).splitlines() == [f"{top}/{name}"] * times
        assert Path(ended[name]["sandbox"], f"{ended[name]['uid']}.rank.sh").exists()
    assert [path for path in top.rglob("*") if path.is_file()] == [top / "logged/logged"]


def test_functions_run_in_the_workdir():
    def where():
        print("said")
        return os.getcwd(), os.path.isdir(os.environ["ENSEMBLE_SANDBOX"])

    pooled = Task(function=where, workdir="pooled")
    wrapped = Task(function=where, workdir="$SHARED/wrapped", pre_exec="true")
    manager = AppManager()
    manager.workflow = [Pipeline(stages=Stage(tasks=[pooled, wrapped]))]
    manager.run()
    assert pooled.result == (os.path.abspath("pooled"), True)
    assert wrapped.result == (str(Path(wrapped.path).with_name("wrapped")), True)
    assert Path(pooled.path, f"{pooled.uid}.out").read_text() == "said\n"
    with Executor() as pool:
        calls = [pool.options(workdir="pool", **more).submit(where) for more in ({}, {"pre_exec": "true"})]
        assert [call.result() for call in calls] == [(os.path.abspath("pool"), True)] * 2
        assert pool.submit(os.getcwd).result() == os.getcwd()
