"""`max_running` and `max_failures` in whole runs, with dependencies."""

from itertools import pairwise

from tests.support import product
from tests.support.resources import LOCAL

STUDY = """
max_failures: 2
stages:
  - name: sample
    tasks:
      - {name: "run-{{n}}", sweep: {n: {from: 1, to: 30}}, max_running: 1, command: "test {{n}} -gt 3"}
  - tasks:
      - {name: mean, after: "sample/*", after_at_least: 90%, command: "true"}
"""


def test_a_study_stops_at_max_failures_and_a_resume_takes_it_to_its_gather():
    done = product.run(STUDY + f"resource: {LOCAL}\n", status=1)
    assert "2 tasks failed, and max_failures is 2" in done.stdout + done.stderr
    assert product.tasks()["run-3"]["attempts"] == 0
    product.ensemble("resume", "last", status=1)
    *runs, mean = product.tasks().values()
    assert [each["state"] for each in (*runs, mean)] == ["FAILED"] * 3 + ["DONE"] * 28
    assert all(first["ended"] <= second["started"] for first, second in pairwise([*runs, mean]))
    assert "Nothing" in product.ensemble("resume", "last", status=1).stderr


def test_a_script_sees_which_tasks_were_released_and_which_were_skipped():
    product.script(
        """
        from ensemble import AppManager, Pipeline, Stage, Task

        bad, good = Task(executable="false"), Task(executable="true")
        skipped, released = Task(executable="true", after=bad), Task(executable="true", after=good)
        manager = AppManager(on_failure="stop_pipeline", max_failures=2)
        manager.workflow = [Pipeline("p", [Stage(tasks=[bad, good, skipped, released])])]
        manager.run()
        assert skipped.state_history == ["DESCRIBED", "CANCELED"], skipped.state_history
        assert bad.uid in skipped.exception
        assert released.state_history == good.state_history and released.state == "DONE"
        """
    )
