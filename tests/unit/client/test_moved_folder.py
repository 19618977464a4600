"""Which texts of a session's tasks follow a move of the workflow's folder."""

import pytest

from ensemble import Task
from ensemble.client.incremental.moving import as_moved
from ensemble.journal.records import PipelineAdded
from ensemble.journal.state import SessionState
from ensemble.model.task import PipelineSpec, StageSpec
from ensemble.workflow.compile import compile_task


def pipeline_with(command):
    return PipelineSpec("p", (StageSpec("s", (compile_task("t", Task(executable=command)),)),))


@pytest.mark.parametrize(
    ("before", "written", "after"),
    [
        ("cat /a/b/x '/a/b'\n/a/b/y", "true", "cat /c/x '/c'\n/c/y"),
        ("cc -I/a/b/include --out=/a/b", "true", "cc -I/c/include --out=/c"),
        ("cat /a/b2 /a/b.old /x/a/b /x-y/a/b", "true", "cat /a/b2 /a/b.old /x/a/b /x-y/a/b"),
        ("cat /a/b/x", "cat /a/b/x", "cat /a/b/x"),
    ],
)
def test_only_the_folder_itself_moves_and_not_where_the_user_has_spelled_it_out(before, written, after):
    state = SessionState([PipelineAdded(0, pipeline_with(before))])
    moved, specs = as_moved(state, "/a/b", "/c", [pipeline_with(written)])
    commands = [each.tasks["t"].spec.recipe.programs[0].executable for each in (state, moved)]
    assert commands == [before, after]
    assert len(specs) == (before != after)
