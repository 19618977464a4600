import json
import os
from pathlib import Path

import pytest

from tests.support.product import ensemble

SETUP = """\
import atexit, os, sys
from ensemble import AppManager, Pipeline, Stage, Task
stage, pipeline, manager = Stage(), Pipeline(), AppManager()
stage.add_tasks(Task(name="md", executable="./md", ranks=int(sys.argv[-1]), gpus_per_rank=1))
pipeline.add_stages(stage)
manager.resource_desc = {"resource": "ornl.summit", "project": "ABC", "walltime": 30, "nodes": 2}
manager.workflow = [pipeline]
"""


def plan(text, *arguments, status=0):
    Path("script.py").write_text(text)
    return ensemble("plan", "script.py", *arguments, status=status)


def test_a_script_gets_its_arguments_and_stops_at_its_first_run():
    Path("neighbour.py").write_text("print('imported')")
    ending = """
import neighbour
os.system("echo from a child")
atexit.register(print, "at exit")
print(sys.argv[1:])
if __name__ == "__main__":
    try:
        manager.run()
    except Exception:
        pass
    open("after", "w")
"""
    done = plan(SETUP + ending, "--json", "--size", "--", "--all", "12")
    assert len(json.loads(done.stdout)["tasks"][0]["ranks"]) == 12
    for printed in ("imported", "from a child", "at exit", "['--size', '--all', '12']"):
        assert printed in done.stderr
    assert sorted(os.listdir()) == ["neighbour.py", "script.py"]


def test_a_script_that_swallows_the_stop_still_submits_nothing():
    ending = "try:\n    manager.run()\nexcept BaseException:\n    pass\natexit.register(manager.run)\n"
    assert "Nothing was submitted" in plan(SETUP + ending, "6").stdout
    assert os.listdir() == ["script.py"]


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("", "script.py: the script ended without calling AppManager.run()"),
        ("1 / 0", "script.py:8: the script raised ZeroDivisionError before it called AppManager.run()"),
        ("sys.exit(3)", "script.py: the script exited with status 3"),
        ("def (", "raised SyntaxError"),
        ("Task(rnks=2)", "error: script.py:8: "),
        ("try:\n    manager.run()\nexcept BaseException:\n    pass", "its 13 ranks need 3 nodes"),
    ],
)
def test_a_script_that_gives_no_plan_gets_a_message(ending, message):
    done = plan(SETUP + ending, "13", status=2)
    assert message in done.stderr and not done.stdout


def test_a_missing_script_is_refused():
    assert "absent.py: there is no such file" in ensemble("plan", "absent.py", status=2).stderr
