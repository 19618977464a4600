"""Whole runs in which tasks come after others: from a file, from callbacks, and resumed."""

import json
from pathlib import Path

import pytest

from ensemble import AppManager, Pipeline, Stage, Task
from ensemble.exceptions import InputError
from tests.support import product


def logged(name, then=":", **fields):
    return {"name": name, "command": f"{then} && echo {name} >>{Path.cwd()}/log", **fields}


def log():
    return Path("log").read_text().split()


def task(name, then=":", **fields):
    return Task(logged(name, then, **fields))


def manage(*pipelines, **options):
    manager = AppManager(**options)
    manager.workflow = list(pipelines)
    return manager


def test_a_file_is_planned_run_and_resumed_with_another_after():
    runs = logged("md", "sleep 0.2; echo {{n}} > $SHARED/e{{n}}", sandbox=False)
    tasks = [
        logged("sum", "ls {{sandbox:run-*/*/md}} && cat $SHARED/e1 $SHARED/e2", sandbox=False),
        logged("bad", "false"),
        logged("plot", after=["sum", "bad"]),
        logged("late", f"sleep 0.2; test -e {Path.cwd()}/go"),
    ]
    document = {
        "pipelines": [
            {"name": "post", "tasks": tasks},
            {"name": "run-{{n}}", "sweep": {"n": [1, 2]}, "tasks": [runs]},
        ]
    }
    plan = json.loads(product.ensemble("plan", product.write(document), "--json").stdout)
    assert plan["dependencies"][0] == {
        "entry": "post/sum",
        "tasks": 1,
        "after": [{"pattern": "{{sandbox:run-*/*/md}}", "tasks": 2, "implied": True}],
    }
    assert plan["tasks"][2]["after"] == ["sum", "bad"]
    product.run(document, status=1)
    assert log() == ["md", "md", "sum"]

    Path("go").touch()
    tasks[1].update(logged("bad", after=["p*", "*"]))
    tasks[2]["after"] = ["late", "run-*/*/*"]
    product.ensemble("resume", "last", "--retry-failed", "--update", product.write(document))
    assert log()[3:] == ["late", "plot", "bad"]


def test_callbacks_and_later_runs_add_tasks_that_come_after_others():
    def grow():
        # Each of the two changes names a task of the other.
        slow = task("slow", "sleep 0.2", after=first)
        between = task("between", after=[slow, "main/one/*"])
        main.stages[1:] = [Stage("two", [slow, task("last", after="new/*/between")])]
        manager.workflow.append(Pipeline("new", Stage("s", between)))

    def spoil():
        spoilt.add_stages(Stage("knot", [task("x", after="y"), task("y", after="x")]))

    first, failing = task("first"), task("failing", "touch left; false")
    main = Pipeline("main", [Stage("one", [first, failing], grow), Stage("dropped", task("never"))])
    spoilt = Pipeline("spoilt", Stage("s", Task(executable=":"), spoil))
    manager = manage(main, spoilt, autoterminate=False)
    manager.run()
    assert log() == ["first", "slow", "between", "last"]
    assert "cycle" in product.inspect()["failed_pipelines"][0]["message"]

    final = task("final", after="main/twoo/*", copy_input_data="$Pipeline_main_Stage_one_Task_failing/left")
    manager.workflow = [Pipeline("later", Stage("s", final))]
    with pytest.raises(InputError, match="Did you mean 'two'"):
        manager.run()
    final.after = "main/two/*"
    manager.run()
    manager.terminate()
    assert log()[4:] == ["final"]


def test_a_resumed_script_waits_for_tasks_whose_uids_have_changed():
    def build():
        made = [task(f"made{n}", "sleep 0.2") for n in (1, 2)]
        gate = task("gate", f"test -e {Path.cwd()}/go")
        makers = Pipeline("makers", [Stage("one", gate), Stage("two", made)])
        users = [
            task("user", after=made),
            task("user", after="makers/two/*"),
            task("user", after=[gate, made[0]]),
        ]
        return makers, Pipeline("users", Stage("s", users))

    manager = manage(*build(), on_failure="stop_pipeline")
    manager.run()
    assert not Path("log").exists()
    Path("go").touch()
    manage(*build(), resume=manager.session, retry_failed=True, on_failure="stop_pipeline").run()
    assert log().index("made1") < log().index("user")
    assert (log()[0], log()[-2:], len(log())) == ("gate", ["user", "user"], 6)


def test_a_resumed_stage_does_not_come_after_what_its_callback_has_added():
    def build():
        def grow():
            pipeline.add_stages(Stage("two", task("md2")))

        tasks = [task("md1"), task("fit", f"test -e {Path.cwd()}/go", after="*/md*")]
        pipeline = Pipeline("p", Stage("one", tasks, grow))
        return pipeline

    (manager := manage(build())).run()
    Path("go").touch()
    manage(build(), resume=manager.session, retry_failed=True).run()
    assert log() == ["md1", "md2", "fit"]
