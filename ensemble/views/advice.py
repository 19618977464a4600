"""Compares what tasks used with what they asked for, and advises what to ask for next time."""

from collections.abc import Callable, Collection, Iterator
from functools import cache
from math import ceil
from typing import NamedTuple

from ensemble.journal.task_state import TaskState
from ensemble.model.shape import Shape
from ensemble.model.states import DONE
from ensemble.session.config import Config
from ensemble.summary.census import Census
from ensemble.summary.kinds import kind_of, stage_name
from ensemble.summary.usage import KindUsage, Samples
from ensemble.text import count
from ensemble.views import phrases
from ensemble.views.job_nodes import JobNodes, NodeType

_LEAST_SPARE_MB = 256


class Advice(NamedTuple):
    kind: str
    tasks: int
    example: str
    """The path of one of them."""
    message: str
    core_seconds: float
    """What these tasks held, by which advice is ordered."""


def advise(census: Census, config: Config, only: Collection[TaskState] = ()) -> list[Advice]:
    """Returns advice for each kind of task, or for the kinds of those in `only`, the weightiest first.

    Tasks that are not done prove nothing, and are left out.
    """
    measured = [task for task in only if task.state == DONE and task.usage]
    if only and not measured:
        return []
    names = {
        stage: stage_name(stage, position)
        for pipeline in {task.stage.pipeline for task in measured}
        for position, stage in enumerate(pipeline.stages)
    }
    wanted = {kind_of(task, names[task.stage]) for task in measured}
    nodes_of = cache(lambda number: JobNodes(census.state.jobs[number - 1], config))
    found = [
        advice
        for kind, usage in sorted(census.usage.items(), key=lambda item: item[1].measured.first)
        if not only or kind in wanted
        for advice in _advise_kind(usage, census, nodes_of)
    ]
    return sorted(found, key=lambda advice: -advice.core_seconds)


def sentence(advice: Advice) -> str:
    who = advice.example if advice.tasks == 1 else f"{count(advice.tasks, 'task')} like {advice.example}"
    return f"{who} {advice.message}"


def _advise_kind(usage: KindUsage, census: Census, nodes_of: Callable[[int], JobNodes]) -> Iterator[Advice]:
    task = census.task(usage.measured.first)
    shape, job = task.spec.shape, nodes_of(task.job)
    held = list(job.holdings(shape, task.layout)) if task.layout else []
    if not held:
        return
    node = job.nodes[held[0][0]]
    cores, gpus = sum(each.cores for _, each in held), sum(each.gpus for _, each in held)
    weight = cores * usage.measured.seconds
    if usage.long:
        # Where the GPUs run out first, cores that are given up would only stand idle elsewhere.
        cores_are_scarce = not gpus or cores / node.cores > gpus / node.gpus + 1e-9
        for kind, some, message in _cpu_advice(usage, shape, cores, cores_are_scarce):
            doubt = ""
            if kind == "idle_cores" and not job.config.launch.pin:
                doubt = " The cores were pretended, so real ones may be used better."
            yield Advice(kind, some.tasks, census.task(some.first).path, message + doubt, weight)
    for kind, message in _memory_advice(usage.measured, shape, node):
        yield Advice(kind, usage.measured.tasks, task.path, message, weight)


def _cpu_advice(
    usage: KindUsage, shape: Shape, cores: float, cores_are_scarce: bool
) -> Iterator[tuple[str, Samples, str]]:
    """Yields the kind, the samples and the message of advice on tasks that use too few or too many cores."""
    held = f"held {phrases.amount(cores, 'core')}"
    idle, crowded = usage.idle, usage.crowded
    # A few slow ones among many are the file system's doing, or their input's, and not the request's.
    if cores >= 2 and cores_are_scarce and 10 * idle.tasks >= usage.long:
        enough = max(1, ceil(idle.busiest / shape.ranks - 0.1))
        if cores <= shape.ranks:
            remedy = "The ranks mostly wait: use fewer, or check that the program is built with MPI."
        elif len(shape.groups) > 1:
            remedy = "Give the ranks fewer cores, or check the program's number of threads."
        else:
            key = "cores_per_rank" if shape.groups[0].cores else "threads_per_process"
            remedy = f"Lower {key} to {enough}, or check the program's number of threads."
        yield "idle_cores", idle, f"{held} and used {_used(idle)}. {remedy}"
    if 10 * crowded.tasks >= usage.long:
        enough = ceil(crowded.busiest / shape.ranks - 0.1)
        remedy = f"Raise cores_per_rank to {enough}, or lower the program's threads."
        yield "busy_cores", crowded, f"{held} and used {_used(crowded)}, at other tasks' cost. {remedy}"


def _used(samples: Samples) -> str:
    used = samples.cpu_microseconds / samples.microseconds
    return "almost none" if used < 0.05 else phrases.number(round(used, 1))


def _memory_advice(samples: Samples, shape: Shape, node: NodeType) -> Iterator[tuple[str, str]]:
    """Yields the kind and the message of advice on memory.

    The peak is that of one process, so a rank that forks may need more.
    """
    rank = max(shape.groups, key=lambda rank: rank.memory_mb)
    peak = ceil(samples.peak_mb)
    enough = 100 * ceil(1.25 * peak / 100)
    facts = f"asked for {rank.memory_mb:,} MB per rank, and the largest process used {peak:,} MB"
    if rank.memory_mb and peak > rank.memory_mb:
        yield "little_memory", f"{facts}. Raise mem_per_process to {enough}, or a full node may run out."
    elif peak and rank.memory_mb >= max(2 * peak, enough + _LEAST_SPARE_MB):
        yield "idle_memory", f"{facts}. Lower mem_per_process to {enough}, if a rank is one process."
    elif not rank.memory_mb and len(shape.groups) == 1 and (has := node.topology.memory_mb):
        ranks = node.places(node.hardware.empty, rank)
        if ranks > 1 and min(ranks, shape.ranks * samples.tasks) * peak > has:
            yield (
                "little_memory",
                f"used up to {peak:,} MB a process, and a node of {has:,} MB may get {ranks} such ranks. "
                f"Set mem_per_process to {min(enough, has)}, so that it gets fewer.",
            )
