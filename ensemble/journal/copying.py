"""Copies a session's state, so that records can be tried on it. That takes a tenth of the time of a replay."""

from copy import copy, deepcopy
from dataclasses import fields, replace
from operator import attrgetter

from ensemble.journal.state import SessionState
from ensemble.journal.task_state import PipelineState, StageState, TaskState

_PLACES = ("spec", "stage")
_other_fields = attrgetter(*(field.name for field in fields(TaskState) if field.name not in _PLACES))


def copy_of(state: SessionState) -> SessionState:
    """Returns a copy of a whole state that shares nothing which a record can change. It has no `on_change`."""
    new = SessionState()
    for field in fields(state):
        if field.name not in ("pipelines", "tasks", "jobs", "on_change"):
            setattr(new, field.name, copy(getattr(state, field.name)))
    new.jobs = deepcopy(state.jobs)
    copies: dict[TaskState, TaskState] = {}
    new.pipelines = {uid: _pipeline(pipeline, new, copies) for uid, pipeline in state.pipelines.items()}
    for task in state.in_memory():
        new.tasks[task.spec.uid] = copies[task]
    return new


def _pipeline(old: PipelineState, state: SessionState, copies: dict[TaskState, TaskState]) -> PipelineState:
    """Returns a copy of a pipeline for `state`, and adds those of its tasks in memory to `copies`."""
    pipeline = replace(old, stages=[])
    for old_stage in old.stages:
        stage, before = replace(old_stage, pipeline=pipeline, tasks=[]), old_stage.tasks
        copies.update((task, _task(task, stage)) for task in old_stage.in_memory)
        if isinstance(before, list):
            stage.tasks = [copies[task] for task in before]
        else:
            tasks = state.make_swept(stage, len(before), before.first)
            tasks.sweeps = [replace(each, rest=_task(each.rest, stage)) for each in before.sweeps]
            tasks.take_rows(before, 0, range(len(before)))
            for position, task in before.in_memory.items():
                if before.sweep_at(position):
                    tasks.in_memory[position] = copies[task]
                else:
                    tasks.append(copies[task])
        pipeline.stages.append(stage)
    return pipeline


def _task(old: TaskState, stage: StageState) -> TaskState:
    return TaskState(old.spec, stage, *_other_fields(old))
