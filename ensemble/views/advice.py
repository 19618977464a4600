"""Compares what tasks used with what they asked for, and advises what to ask for next time."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from math import ceil
from typing import NamedTuple

from ensemble.journal.state import SessionState, TaskState
from ensemble.model.attempt import Usage
from ensemble.model.states import DONE
from ensemble.session.config import Config
from ensemble.text import count
from ensemble.views import phrases
from ensemble.views.job_nodes import JobNodes, NodeType
from ensemble.views.kinds import TaskKind, kind_of, stage_name

# A shorter task is mostly its own start, above all under a launcher.
_SHORTEST_SECONDS = 1.5
_SHORTEST_LAUNCHED_SECONDS = 5
_LEAST_SPARE_MB = 256


class Advice(NamedTuple):
    kind: str
    tasks: int
    example: str
    """The path of one of them."""
    message: str
    core_seconds: float
    """What these tasks held, by which advice is ordered."""


class _Sample(NamedTuple):
    task: TaskState
    seconds: float
    usage: Usage


def advise(state: SessionState, config: Config, only: Collection[TaskState] = ()) -> list[Advice]:
    """Returns advice for each kind of task, or for the kinds of those in `only`, the weightiest first.

    Tasks that are not done prove nothing, and are left out.
    """
    kinds: defaultdict[TaskKind, list[_Sample]] = defaultdict(list)
    wanted, chosen = set(), set(only)
    for pipeline in state.pipelines.values():
        if pipeline.spec.services:
            continue
        for position, stage in enumerate(pipeline.stages):
            name = stage_name(stage, position)
            for task in stage.tasks:
                if task.state == DONE and task.usage and (seconds := run_seconds(task)):
                    kind = kind_of(task, name)
                    kinds[kind].append(_Sample(task, seconds, task.usage))
                    if task in chosen:
                        wanted.add(kind)
    jobs = [JobNodes(job, config) for job in state.jobs]
    found = [
        advice
        for kind, samples in kinds.items()
        if not chosen or kind in wanted
        for advice in _advise_kind(samples, jobs[samples[0].task.job - 1], pinned=config.launch.pin)
    ]
    return sorted(found, key=lambda advice: -advice.core_seconds)


def run_seconds(task: TaskState) -> float | None:
    """Returns how long a task's last attempt ran, without the staging of its outputs."""
    if task.ended is None or not task.attempts:
        return None
    last = task.all_attempts[-1]
    return None if last.ended is None else last.ended - last.started


def sentence(advice: Advice) -> str:
    who = advice.example if advice.tasks == 1 else f"{count(advice.tasks, 'task')} like {advice.example}"
    return f"{who} {advice.message}"


def _advise_kind(samples: Sequence[_Sample], job: JobNodes, pinned: bool) -> Iterator[Advice]:
    task = samples[0].task
    held = list(job.holdings(task.spec.shape, task.layout)) if task.layout else []
    if not held:
        return
    node = job.nodes[held[0][0]]
    cores, gpus = sum(each.cores for _, each in held), sum(each.gpus for _, each in held)
    threads = sum(each.exactly.cpus.bit_count() for _, each in held)
    weight = cores * sum(sample.seconds for sample in samples)
    shortest = _SHORTEST_LAUNCHED_SECONDS if job.rules.launches(task.spec.shape) else _SHORTEST_SECONDS
    if long := [sample for sample in samples if sample.seconds >= shortest]:
        # Where the GPUs run out first, cores that are given up would only stand idle elsewhere.
        cores_are_scarce = not gpus or cores / node.cores > gpus / node.gpus + 1e-9
        for kind, some, message in _cpu_advice(long, cores, threads, cores_are_scarce):
            doubt = ""
            if kind == "idle_cores" and not pinned:
                doubt = " The cores were pretended, so real ones may be used better."
            yield Advice(kind, len(some), some[0].task.path, message + doubt, weight)
    for kind, message in _memory_advice(samples, node):
        yield Advice(kind, len(samples), task.path, message, weight)


def _cpu_advice(
    samples: Sequence[_Sample], cores: float, threads: int, cores_are_scarce: bool
) -> Iterator[tuple[str, Sequence[_Sample], str]]:
    """Yields the kind, the samples and the message of advice on tasks that use too few or too many cores."""
    shape = samples[0].task.spec.shape
    held = f"held {phrases.amount(cores, 'core')}"
    idle = [sample for sample in samples if sample.usage.cpu_seconds <= 0.4 * cores * sample.seconds]
    crowded = [sample for sample in samples if sample.usage.cpu_seconds > 1.5 * threads * sample.seconds]
    # A few slow ones among many are the file system's doing, or their input's, and not the request's.
    if cores >= 2 and cores_are_scarce and 10 * len(idle) >= len(samples):
        busiest = max(sample.usage.cpu_seconds / sample.seconds for sample in idle)
        enough = max(1, ceil(busiest / shape.ranks - 0.1))
        if cores <= shape.ranks:
            remedy = "The ranks mostly wait: use fewer, or check that the program is built with MPI."
        elif len(shape.groups) > 1:
            remedy = "Give the ranks fewer cores, or check the program's number of threads."
        else:
            key = "cores_per_rank" if shape.groups[0].cores else "threads_per_process"
            remedy = f"Lower {key} to {enough}, or check the program's number of threads."
        yield "idle_cores", idle, f"{held} and used {_used(idle)}. {remedy}"
    if 10 * len(crowded) >= len(samples):
        busiest = max(sample.usage.cpu_seconds / sample.seconds for sample in crowded)
        remedy = (
            f"Raise cores_per_rank to {ceil(busiest / shape.ranks - 0.1)}, or lower the program's threads."
        )
        yield "busy_cores", crowded, f"{held} and used {_used(crowded)}, at other tasks' cost. {remedy}"


def _used(samples: Sequence[_Sample]) -> str:
    used = sum(sample.usage.cpu_seconds for sample in samples) / sum(sample.seconds for sample in samples)
    return "almost none" if used < 0.05 else phrases.number(round(used, 1))


def _memory_advice(samples: Sequence[_Sample], node: NodeType) -> Iterator[tuple[str, str]]:
    """Yields the kind and the message of advice on memory.

    The peak is that of one process, so a rank that forks may need more.
    """
    shape = samples[0].task.spec.shape
    rank = max(shape.groups, key=lambda rank: rank.memory_mb)
    peak = ceil(max(sample.usage.peak_mb for sample in samples))
    enough = 100 * ceil(1.25 * peak / 100)
    facts = f"asked for {rank.memory_mb:,} MB a rank, and the largest process used {peak:,} MB"
    if rank.memory_mb and peak > rank.memory_mb:
        yield "little_memory", f"{facts}. Raise mem_per_process to {enough}, or a full node may run out."
    elif peak and rank.memory_mb >= max(2 * peak, enough + _LEAST_SPARE_MB):
        yield "idle_memory", f"{facts}. Lower mem_per_process to {enough}, if a rank is one process."
    elif not rank.memory_mb and len(shape.groups) == 1 and (has := node.topology.memory_mb):
        ranks = node.places(node.hardware.empty, rank)
        if ranks > 1 and min(ranks, shape.ranks * len(samples)) * peak > has:
            yield (
                "little_memory",
                f"used up to {peak:,} MB a process, and a node of {has:,} MB may get {ranks} such ranks. "
                f"Set mem_per_process to {min(enough, has)}, so that it gets fewer.",
            )
