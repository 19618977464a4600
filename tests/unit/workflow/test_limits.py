"""What `max_running` counts together, and what `retry_memory` needs."""

from functools import partial

import pytest

from ensemble import Task
from ensemble.exceptions import EnTKValueError
from ensemble.workflow.objects import Compiler
from tests.support import yaml_reading


def sharing(specs):
    """Returns for each task the position of the first one with the same limit."""
    limits = [spec.limit for spec in specs]
    assert all(limits)
    return [limits.index(limit) for limit in limits]


def test_an_entry_has_one_limit_through_all_sweeps_and_wherever_it_stands():
    entries = [
        {"name": "a-{{n}}", "command": "true", "sweep": {"n": [1, 2]}},
        {"command": "true"},
        {"command": "true"},
    ]

    def compiled(tasks):
        pipeline = {"name": "p-{{m}}", "sweep": {"m": [1, 2]}, "tasks": tasks}
        return yaml_reading.tasks({"defaults": {"max_running": 2}, "pipelines": [pipeline]})

    assert sharing(compiled(entries)) == [0, 0, 2, 3] * 2
    assert compiled(entries)[0].limit == compiled(entries[::-1])[2].limit


def test_in_python_tasks_of_one_program_or_function_count_together():
    commands = "./sim-1 a", "./sim-2 b", "python fit.py", "python plot.py"
    tasks = [Task(executable=command, max_running=2) for command in commands]
    tasks += [Task(function=function, max_running=2) for function in (abs, partial(abs, 1), round)]
    tasks.append(Task(executable="./sim-1", max_running=3))
    assert sharing([Compiler().task(task, "") for task in tasks]) == [0, 0, 2, 3, 4, 4, 6, 7]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ("retry_memory: 2, retries: 1", "`mem_per_process`, which is not set"),
        ("retry_memory: 2, mem_per_process: 1G", "has no `retries`"),
        ("retry_memory: 1", "retry_memory"),
        ("retry_memory: .nan", "retry_memory"),
        ("max_running: 0", "max_running"),
    ],
)
def test_a_limit_that_cannot_work_is_refused_with_its_line(fields, words):
    yaml_reading.assert_refused(f"tasks:\n  - {{command: 'true', {fields}}}\n", "run.yaml:2", words)


def test_a_service_takes_no_limit():
    with pytest.raises(EnTKValueError, match="services/db: a service keeps one place"):
        Compiler().services([Task(name="db", executable="true", max_running=1)])
