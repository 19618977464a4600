"""What becomes of the uids in a task's text when the objects take over those of a session."""

import pytest

from ensemble import Task
from ensemble.client.manager.script_uids import ScriptUids
from ensemble.workflow.objects import Compiler

SHARED = "/my sessions/study/shared"


@pytest.fixture
def swapped():
    """Gives two tasks that have swapped their uids, a third that was made before, and a way to compile one."""
    first, second, early, warnings = Task(name="first"), Task(name="second"), Task(), []
    uids = ScriptUids(SHARED, {"task": 0, "stage": 0, "pipeline": 0}, {}, warnings.append)
    for task, uid in ((first, second.uid), (second, first.uid)):
        uids.take_over(task, uid)

    def compiled(task, command):
        task.executable = command
        uids.admit(task)
        return uids.rewrite(Compiler().task(task, "task")).recipe.programs[0].executable

    return first, second, early, compiled, warnings


def test_a_task_that_was_made_earlier_means_the_uid_of_then(swapped):
    first, second, early, compiled, warnings = swapped
    then = second.uid
    assert compiled(early, f"cp ../{then}/a /other/{then}/a") == f"cp ../{first.uid}/a /other/{then}/a"
    assert "taken to mean first" in warnings[0]


def test_a_later_task_means_the_uid_of_now(swapped):
    _, second, _, compiled, warnings = swapped
    assert compiled(Task(), f"cat ../{second.uid}/a") == f"cat ../{second.uid}/a"
    assert "taken to mean second" in warnings[0]


def test_a_path_is_always_the_sessions(swapped):
    _, second, early, compiled, warnings = swapped
    command = f"cat '{SHARED}/{second.uid}/{second.uid}.out'"
    assert compiled(early, command) == command
    assert not warnings


def test_a_task_stays_the_same_key():
    task, other = Task(), Task()
    table = {task: 1, other: 2}
    ScriptUids(SHARED, {}, {}, print).take_over(task, other.uid)
    assert (table[task], table[other]) == (1, 2)
