"""Turns runs of like tasks into sweeps, as compiling a file does. The rest of the simulator knows them as listed."""

from itertools import groupby

from msgspec.structs import replace

from ensemble.model.sweep import Numbers, mark
from ensemble.model.task import Sweep, SweptTasks


def has_sweeps(seed):
    return seed % 5 == 3


def copy_of(model, number):
    return replace(model, uid=f"t{number}", name=f"c{number}")


def with_sweeps(pipeline):
    return replace(pipeline, stages=tuple(map(_stage, pipeline.stages)))


def _stage(stage):
    def likeness(entry):
        position, task = entry
        return (replace(task, uid="", name=""), int(task.name[1:]) - position) if task.name else task

    runs = [[task for _, task in run] for _, run in groupby(enumerate(stage.tasks), likeness)]
    if len(runs) == len(stage.tasks):
        return stage
    return replace(stage, tasks=SweptTasks(tuple(map(_sweep, runs))))


def _sweep(copies):
    first, *others = copies
    if not others:
        return Sweep(first)
    return Sweep(replace(first, name=f"c{mark(0)}"), ((Numbers(int(first.name[1:]), 1, len(copies)),),))
