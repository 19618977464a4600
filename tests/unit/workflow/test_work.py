"""Which fields of a task are a change for an incremental run."""

from pathlib import Path

import pytest
import yaml

from ensemble.client.yaml_request import request_from_yaml
from ensemble.workflow import staging, work
from ensemble.workflow.description import TaskFields

PLAIN = {"executable": "solve", "mem_per_process": 100, "retries": 1}
CHANGES = {
    "executable": "other", "arguments": ["x"], "environment": {"A": "1"}, "prefix": "time",
    "pre_launch": ["a"], "pre_exec": ["a"], "post_exec": ["a"], "post_launch": ["a"],
    "sandbox": "s", "workdir": "w", "stdout": "o", "stderr": "e", "templates": ["deck"],
    **dict.fromkeys((*staging.INPUTS, *staging.OUTPUTS), ("deck > b",)),
}  # fmt: skip
NO_CHANGES = {
    "ranks": 4, "cores_per_rank": 2, "threads_per_rank": 2, "gpus_per_rank": 1, "mem_per_process": "2G",
    "lfs_per_process": 5, "ranks_per_node": 1, "rank_groups": [{"ranks": 2}, {"cores_per_rank": 2}], "mpi": True,
    "openmp": True, "gpu_visibility": "node", "exec_scope": "task", "priority": 3, "retries": 2, "retry_pause": 9,
    "pool": "sim", "retry_memory": 2, "timeout": 9, "stall_timeout": 9, "duration": 9, "checkpoint_signal": "USR1",
    "checkpoint_before": 9, "error_is_fatal": True, "stage_on_error": True, "metadata": {"a": 1}, "max_running": 1,
    "tags": {"exclusive": True}, "creates": ["f"], "results": {"e": "(.)"},
}  # fmt: skip
COMPARED_ELSEWHERE = {"name", "after", "after_at_least", "depends_on_files", "python_env", "tag", "entk"}


def compiled(**fields):
    Path("deck").write_text("text")
    Path("run.yaml").write_text(yaml.safe_dump({"tasks": [PLAIN | fields]}))
    return request_from_yaml(Path("run.yaml")).workflow.pipelines[0].stages[0].tasks[0]


def test_each_field_has_been_thought_about():
    assert TaskFields.model_fields.keys() == CHANGES.keys() | NO_CHANGES.keys() | COMPARED_ELSEWHERE


@pytest.mark.parametrize("field", [*CHANGES, *NO_CHANGES])
def test_only_what_a_task_does_is_a_change(field):
    old, new = compiled(), compiled(**{field: (CHANGES | NO_CHANGES)[field]})
    assert old != new
    assert (work.what_differs(old, new) is not None) == (field in CHANGES)
