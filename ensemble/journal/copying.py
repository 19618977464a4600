"""Copies a session's state, so that records can be tried on it. That takes a tenth of the time of a replay."""

from copy import copy, deepcopy
from dataclasses import fields, replace
from operator import attrgetter

from ensemble.journal.state import SessionState
from ensemble.journal.task_state import PipelineState, TaskState

_PLACES = ("spec", "stage")
_other_fields = attrgetter(*(field.name for field in fields(TaskState) if field.name not in _PLACES))


def copy_of(state: SessionState) -> SessionState:
    """Returns a copy of a whole state that shares nothing which a record can change. It has no `on_change`."""
    new = SessionState()
    for field in fields(state):
        if field.name not in ("pipelines", "tasks", "jobs", "on_change", "sweeps"):
            setattr(new, field.name, copy(getattr(state, field.name)))
    new.jobs = deepcopy(state.jobs)
    copies: dict[TaskState, TaskState] = {}
    new.pipelines = {uid: _pipeline(pipeline, copies) for uid, pipeline in state.pipelines.items()}
    new.tasks = {uid: copies[task] for uid, task in state.tasks.items()}
    return new


def _pipeline(old: PipelineState, copies: dict[TaskState, TaskState]) -> PipelineState:
    """Returns a copy of a pipeline, and adds those of its tasks to `copies`."""
    pipeline = replace(old, stages=[])
    for old_stage in old.stages:
        stage = replace(old_stage, pipeline=pipeline)
        stage.tasks = [TaskState(task.spec, stage, *_other_fields(task)) for task in old_stage.tasks]
        copies.update(zip(old_stage.tasks, stage.tasks, strict=True))
        pipeline.stages.append(stage)
    return pipeline
