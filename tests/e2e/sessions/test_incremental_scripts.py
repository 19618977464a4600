"""Incremental runs of scripts, each in a process of its own, whose uids start from 0 as the session's did."""

import json
import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest

from ensemble import AppManager
from ensemble.exceptions import InputError
from tests.support import product
from tests.support.waiting import wait_for

COMMON = """
import json, os, sys
from ensemble import AppManager, Pipeline, Stage, Task

O = json.loads(sys.argv[1])

def job(name, command="true", **fields):
    return Task(name=name, executable=f"echo {name} >>{os.getcwd()}/ran; {command}", **fields)

def output(task):
    return open(f"{task.path}/{task.uid}.out").read().strip()

def report(**found):
    json.dump(found, open("report.json", "w"))

manager = AppManager(name="study", **O.get("keywords", {"incremental": True}))
"""


def write(text):
    product.write(COMMON + textwrap.dedent(text), "script.py")


def run(status=0, **options):
    """Returns the names of the tasks that have run, and the script's report or else its errors."""
    Path("ran").write_text("")
    done = product.finish(product.start(sys.executable, "script.py", json.dumps(options)), status)
    found = done.stderr if status else json.loads(Path("report.json").read_text())
    return sorted(Path("ran").read_text().split()), found


def planned(*flags, **options):
    plan = json.loads(product.ensemble("plan", "--json", *flags, "script.py", json.dumps(options)).stdout)
    return {task["path"].rpartition("/")[2]: task["reason"]["kind"] for task in plan["tasks"]}


def contents():
    return {path: path.read_bytes() for path in Path("sessions").rglob("*") if path.is_file()}


def test_objects_take_over_the_session_and_uids_in_their_text_follow(monkeypatch):
    write("""
        SCALE = O.get("scale", 2)

        def scaled(values):
            open(RAN, "a").write("call\\n")
            return SCALE * sum(map(len, values))

        RAN = os.path.abspath("ran")
        runs = {T: job(f"md-{T}", f"echo E={T} | tee log", results={"E": r"E=(\\d+)"}) for T in O["T"]}
        last = job("last", f"cat $SHARED/{runs[320].uid}/log")
        call = Task(function=scaled, args=({"a", "bb", "ccc", O.get("uid") and last.uid or ""},))
        both = job("both", "cat log", after=[runs[320]], copy_input_data=[])
        main = Pipeline("main", [Stage("md", list(runs.values())), Stage("end", [last, call])])
        both.copy_input_data = [f"$Pipeline_{main.uid}_Stage_{main.stages[0].uid}_Task_{runs[320].uid}/log"]
        manager.workflow = [main, Pipeline("other", Stage("one", both))]
        manager.run()
        report(
            states=sorted({each.state for each in (main, *main.stages, *runs.values(), last, call, both)}),
            values=[[each.exit_code, each.result_values["E"], output(each)] for each in runs.values()],
            read=[output(last), output(both)],
            result=call.result,
        )
    """)
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    ran, first = run(T=[300, 320], keywords={})
    assert ran == ["both", "call", "last", "md-300", "md-320"]
    monkeypatch.setenv("PYTHONHASHSEED", "2")
    assert run(T=[320, 300]) == ([], first | {"values": first["values"][::-1]})
    before = contents()
    assert planned("--rerun", "both", T=[300, 320], scale=3, keywords={}).keys() == {"both", "task.000003"}
    assert "a call cannot be rewritten" in run(2, T=[290, 300, 320], uid=True, scale=4)[1]
    assert "has no task 'nope'" in run(2, T=[320], keywords={"keep": "nope"})[1]
    assert contents() == before

    ran, found = run(T=[290, 300, 320], scale=3)
    assert ran == ["call", "last", "md-290"]
    assert found == {
        "states": ["DONE"],
        "values": [[0, T, f"E={T}"] for T in (290, 300, 320)],
        "read": ["E=320", "E=320"],
        "result": 18,
    }


LOOP = """
    loop, made = Pipeline("loop"), []
    final = job("final")
    workflow = [loop]

    def step():
        if O.get("raises") == len(made):
            raise ValueError("no good")
        value = int(output(made[-1])) if made else 0
        if len(made) == 1:
            workflow.append(Pipeline("side", Stage(tasks=job("side", f"cat {made[0].path}/*.out"))))
        if len(made) < O["limit"]:
            more = 10 if len(made) == O.get("jump") else 1
            made.append(job(f"it-{len(made)}", f"echo {value + more}"))
            loop.stages.insert(len(made) - 1, Stage(tasks=made[-1], post_exec=step))
        else:
            final.arguments = [str(value)]

    loop.add_stages(Stage(tasks=final))
    step()
    manager.workflow = workflow
    manager.run()
    report(values=[int(output(each)) for each in made], states=[each.state for each in (*workflow, final)])
"""


def test_callbacks_see_stored_results_and_what_they_add_is_compared():
    write(LOOP)
    done = ["DONE"] * 3
    assert run(limit=3)[0] == ["final", "it-0", "it-1", "it-2", "side"]
    before = contents()
    assert run(limit=3) == ([], {"values": [1, 2, 3], "states": done})
    assert planned(limit=5) == {"it-3": "new", "final": "new"}
    assert "ValueError: no good" in run(2, limit=5, raises=2)[1]
    assert contents() == before
    assert run(limit=5, jump=2) == (
        ["final", "it-2", "it-3", "it-4"],
        {"values": [1, 2, 12, 13, 14], "states": done},
    )
    assert run(limit=5, jump=2) == ([], {"values": [1, 2, 12, 13, 14], "states": done})
    assert run(limit=5, jump=2, keywords={"resume": "study"}) == (
        [],
        {"values": [1, 2, 12, 13, 14], "states": done},
    )


def test_each_run_is_compared_when_it_comes():
    write("""
        first = job("first", f"echo {O['a']} >$SHARED/a")
        manager.workflow = [Pipeline(stages=Stage(tasks=first))]
        manager.run()
        second = job("second", f"cat $SHARED/a; echo {O['b']}", after=[first])
        manager.workflow = [Pipeline(stages=Stage(tasks=second))]
        manager.run()
        manager.terminate()
        report(read=output(second).split())
    """)
    keywords = {"incremental": True, "autoterminate": False}
    assert run(a=1, b=1, keywords=keywords)[0] == ["first", "second"]
    assert run(a=1, b=2, keywords=keywords) == (["second"], {"read": ["1", "2"]})
    assert run(a=3, b=2, keywords=keywords) == (["first", "second"], {"read": ["3", "2"]})
    assert run(a=3, b=2, keywords=keywords) == ([], {"read": ["3", "2"]})


def test_a_script_takes_over_the_job_of_one_that_has_died():
    write("""
        here = os.getcwd()
        slow = job("slow", f"touch {here}/up; until [ -e {here}/go ]; do sleep 0.05; done")
        pipeline = Pipeline("p", Stage("s", slow, lambda: pipeline.add_stages(Stage("t", job("added")))))
        manager.workflow = [pipeline]
        if O.get("go"):
            manager.workflow.append(Pipeline("q", Stage("s", job("go", f"touch {here}/go"))))
        manager.run()
        report(states=[pipeline.state, slow.state], stages=len(pipeline.stages))
    """)
    first = product.start(sys.executable, "script.py", "{}")
    wait_for(Path("up").exists, "the task")
    assert "another client attends to it" in run(2, go=True)[1]
    os.kill(first.pid, signal.SIGKILL)
    first.wait()
    wait_for(lambda: next(Path("sessions").glob("*/client")).read_text().strip() == "gone", "the end")
    assert run(go=True) == (["added", "go"], {"states": ["DONE", "DONE"], "stages": 2})
    assert len(product.inspect()["tasks"]) == 3
    first.communicate()


@pytest.mark.parametrize("other", [{"resume": "last"}, {"rts": "mock"}])
def test_what_cannot_be_incremental_is_refused(other):

    with pytest.raises(InputError, match="incremental"):
        AppManager(incremental=True, **other)
