"""`Task(function=...)` among the commands of a pipeline."""

import os
import threading
from pathlib import Path

import pytest

from ensemble import AppManager, Pipeline, Stage, Task
from ensemble.exceptions import InputError
from tests.support import product


def run(*stages, **options):
    manager = AppManager(**options)
    manager.workflow = [Pipeline(name="p", stages=list(stages))]
    manager.run()
    return manager


def test_functions_mix_with_commands_staging_and_callbacks():
    simulate = Task(
        name="simulate", executable="echo 21 > out.txt", copy_output_data=["out.txt > $SHARED/out.txt"]
    )
    analyse = Task(
        name="analyse",
        function=lambda name, factor: (int(Path(name).read_text()) * factor, os.getcwd()),
        args=["out.txt"],
        kwargs={"factor": 2},
        link_input_data=["$SHARED/out.txt"],
    )
    broken, report = Task(name="broken", function=int, args=("x",)), Task(name="report", function=print)
    second = Stage(tasks=[analyse, broken], post_exec=lambda: report.update(args=(analyse.result[0],)))
    assert analyse.result is None
    run(Stage(tasks=[simulate]), second, Stage(tasks=[report]))
    assert analyse.state == "DONE" and analyse.result == (42, analyse.path)
    assert broken.state == "FAILED" and broken.result is None and "raised ValueError" in broken.exception
    assert product.output(product.tasks()["report"]) == "42\n"


def test_a_resumed_script_gets_the_results_that_are_done():
    text = """
        import os, sys
        from ensemble import AppManager, Pipeline, Stage, Task

        here = os.getcwd()
        first = Task(name="first", function=os.getpid)
        second = Task(name="second", function=lambda: os.path.getsize(f"{here}/repaired"))
        manager = AppManager(**({"resume": "last", "retry_failed": True} if os.path.exists("repaired") else {}))
        manager.workflow = [Pipeline(name="p", stages=[Stage(name="s", tasks=[first, second])])]
        manager.run()
        print(first.result, second.result)
    """
    pid, missing = product.script(text).stdout.split()
    Path("repaired").write_text("abc")
    assert missing == "None" and product.script(text).stdout.split() == [pid, "3"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"function": print, "executable": "ls"}, "p/s/t: function: a task runs a function"),
        ({"executable": "ls", "args": ["-l"]}, "A command takes `arguments`"),
        ({"function": print, "args": [threading.Lock()]}, "p/s/t: function: an argument cannot be sent"),
        ({"function": "print"}, "function"),
    ],
)
def test_bad_functions_are_refused_before_the_queue(fields, words):
    with pytest.raises(InputError) as caught:
        run(Stage(name="s", tasks=[Task(name="t", **fields)]))
    assert words in str(caught.value) and not os.path.exists("sessions")


@pytest.mark.parametrize(
    "fields",
    [
        lambda task, stage: {"function": lambda: task.result},
        lambda task, stage: {"function": print, "args": (task,)},
        lambda task, stage: {"function": print, "kwargs": {"end": [stage]}},
        lambda task, stage: {"function": print, "args": (Pipeline(),)},
    ],
)
def test_what_has_not_ended_is_not_sent(fields):
    stage = Stage(tasks=(task := Task(function=int)))
    with pytest.raises(InputError, match=r"has not ended.*post_exec"):
        run(stage, Stage(tasks=Task(**fields(task, stage))))
    assert not os.path.exists("sessions")


def test_a_task_that_has_ended_is_sent_with_its_result():
    first, second = Task(name="abc", function=lambda: first.name), Task(function=int)
    stage = Stage(tasks=first, post_exec=lambda: second.update(function=lambda: first.result * 2))
    run(stage, Stage(tasks=second))
    assert second.result == "abcabc"


@pytest.mark.parametrize(
    "fields",
    [
        {"args": 3},
        {"args": {1, 2}},
        {"args": range(3)},
        {"args": "ab"},
        {"arguments": [3]},
        {"arguments": [None]},
    ],
)
def test_arguments_in_another_form_point_to_args(fields):
    with pytest.raises(InputError, match=r"args=\(x,\)"):
        Task(function=print, **fields)
    with pytest.raises(InputError, match=r"args=\(x,\)|expected text"):
        (task := Task(function=print)).update(fields)
        run(Stage(tasks=task))
