"""Advises what to change in the next run. Each piece of advice rests on a figure, and states it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from ensemble.journal.task_state import TaskState
from ensemble.model.shape import Shape
from ensemble.model.states import DONE
from ensemble.text import count, duration
from ensemble.views import advice, job_phrases
from ensemble.views.report.findings.facts import Facts
from ensemble.views.report.findings.idle import Reason
from ensemble.views.report.findings.job_room import JobRoom
from ensemble.views.report.findings.queues import time_in_queue
from ensemble.views.report.wording import percent, short_path
from ensemble.views.spans import AttemptSpan, JobSpan

_LEAST_SHARE = 0.1
_LEAST_SECONDS = 5
"""For each node of the largest job. A brief trial is mostly overhead, which says nothing of a real run."""
_LONG_QUEUE_SECONDS = 600
_FOR_LOST_WORK = {
    "walltime": "Ask for a longer `walltime`, give the tasks a `duration` so that none starts too late, "
    "or let them save their work with `checkpoint_signal`.",
    "preempted": "Let the tasks save their work with `checkpoint_signal`, or use a queue that does not preempt.",
    "out_of_memory": "Set `mem_per_process` to what a rank needs.",
    "timeout": "Raise their `timeout` if they were only slow, or lower it if they hang.",
    "exit": "Try a few tasks first with `--only`, or stop a bad run early with `max_failures`.",
}


class Advice(NamedTuple):
    kind: str
    finding: str
    remedy: str
    example: TaskState | None = None


def advise(facts: Facts) -> list[Advice]:
    """Returns advice on the jobs, for the largest loss first, and then that on tasks' requests."""
    nodes = facts.accounts.nodes
    largest = max((job.node_share * (len(job.nodes) + job.absent_nodes) for job in facts.jobs), default=0)
    losses: list[tuple[float, str, Callable[[Facts], tuple[str, str, TaskState | None] | None]]] = [
        (nodes.failed, "failed", _on_failed_work),
        (nodes.start_up, "start_up", _on_start_up),
        *((facts.idle.get(reason, 0), reason, advisor) for reason, advisor in _FOR_IDLE_TIME.items()),
    ]
    found = []
    for seconds, kind, advisor in sorted(losses, key=lambda loss: -loss[0]):
        is_large = seconds and seconds >= max(_LEAST_SHARE * nodes.total, _LEAST_SECONDS * largest)
        if is_large and (words := advisor(facts)):
            finding, remedy, example = words
            found.append(
                Advice(kind, f"{percent(seconds, nodes.total)} of the node time {finding}", remedy, example)
            )
    return [*found, *_on_requests(facts), *_on_the_walltime(facts)]


_Words = tuple[str, str, TaskState | None] | None
"""How the time was lost, the remedy, and a task to look at; or None if the figures suggest no remedy."""


def _on_failed_work(facts: Facts) -> _Words:
    lost: defaultdict[str, float] = defaultdict(float)
    examples: dict[str, TaskState] = {}
    for span in facts.attempts:
        if span.is_lost and (cause := span.attempt.end.cause):
            lost[cause.kind] += _weight(span)
            examples.setdefault(cause.kind, span.task)
    kind = max(lost, key=lambda kind: lost[kind], default="")
    if kind not in _FOR_LOST_WORK or 2 * lost[kind] < sum(lost.values()):
        return None
    return (
        f"went into attempts that were lost, mostly with the cause {kind}.",
        _FOR_LOST_WORK[kind],
        examples[kind],
    )


def _on_start_up(facts: Facts) -> _Words:
    if not (facts.attempts and any(map(_is_in_a_batch_system, facts.jobs))):
        return None
    remedy = "Give each job more work, or keep one job for several runs with `--keep-open`."
    return f"went into starting {count(len(facts.jobs), 'job')}.", remedy, None


def _on_the_tail(facts: Facts) -> _Words:
    finding, job = "was idle because no task was left to start.", _worst_job(facts, "tail")
    used, attempts = facts.idle_of[job].most_nodes, facts.in_job[job]
    if used < len(job.nodes) and _is_in_a_batch_system(job):
        where = f" of {job_phrases.name(job.job)}" if len(facts.jobs) > 1 else ""
        finding += f" At most {used:,} of the {len(job.nodes):,} nodes{where} had a task at once."
        return finding, f"For so little work, ask for {count(used, 'node')}.", None
    last = max(attempts, key=lambda span: span.ended)
    seconds, late = last.ended - last.started, last.started - job.ready
    usual = sorted(span.ended - span.started for span in attempts)[len(attempts) // 2]
    is_free_to_move = not (last.task.spec.after or last.task.stage is not last.task.stage.pipeline.stages[0])
    if seconds >= 2 * usual and late >= 0.25 * seconds and is_free_to_move and last.attempt.number == 1:
        finding += f" The last to end, {short_path(last.task)}, ran for {duration(seconds)}"
        finding += f" but started only after {duration(late)}."
        return (
            finding,
            "Give the long tasks a `duration` or a higher `priority`, so that they start first.",
            last.task,
        )
    return (finding, fewer, None) if (fewer := _fewer_nodes(job)) else None


def _on_dependencies(facts: Facts) -> _Words:
    finding = "was idle while tasks waited for the ones before them."
    remedies = [_fewer_nodes(_worst_job(facts, "dependencies"))]
    pairs = (pair for pipeline in facts.state.pipelines.values() for pair in pairwise(pipeline.stages))
    if any(len(earlier.tasks) > 1 and len(later.tasks) > 1 for earlier, later in pairs):
        remedies.insert(
            0, "Where a task needs only some of the stage before it, use `after` in place of stages."
        )
    return (finding, " ".join(filter(None, remedies)), None) if any(remedies) else None


def _on_the_cap(facts: Facts) -> _Words:
    job = _worst_job(facts, "launcher_cap")
    rules, launcher = job.rules, job.config.launch.method
    caps = [
        words
        for cap, words in (
            (rules.max_launches, f"{count(rules.max_launches, 'call')} of {launcher} at once"),
            (
                rules.max_launches_per_node,
                f"{count(rules.max_launches_per_node, 'call')} of {launcher} per node",
            ),
            (rules.max_multi_node, f"{count(rules.max_multi_node, 'task')} per node to span several nodes"),
        )
        if cap
    ]
    remedy = "Give each task more cores or GPUs" + (
        ", or ask for fewer nodes." if rules.max_launches else "."
    )
    if not rules.node_local_mpi and (rules.max_launches or rules.max_launches_per_node):
        remedy += " With `node_local_mpi`, tasks that fit one node do not count against the cap."
    return (
        f"was idle although ready tasks would have fitted. The machine allows only {', and '.join(caps)}.",
        remedy,
        None,
    )


def _on_packing(facts: Facts) -> _Words:
    """Advises only if the tasks that have taken most of the job could not fill it even when it was empty."""
    job = _worst_job(facts, "packing")
    weights: defaultdict[Shape, float] = defaultdict(float)
    for span in facts.in_job.get(job, ()):
        weights[span.attempt.shape] += _weight(span)
    if not weights or 2 * weights[shape := max(weights, key=lambda each: weights[each])] < sum(
        weights.values()
    ):
        return None
    room = JobRoom(job)
    at_once = room.empty.at_once(shape)
    if not 0 < (filled := at_once * room.worth(shape) / len(job.nodes)) <= 0.9 or facts.idle.get(
        "launcher_cap"
    ):
        return None
    example = next(span.task for span in facts.in_job[job] if span.attempt.shape == shape)
    finding = (
        f"was idle between tasks. Only {count(at_once, 'task')} like {short_path(example)} can run at once, "
        f"which fills {percent(filled, 1)} of the job."
    )
    what = "cores, GPUs and `mem_per_process`" if shape.memory_mb else "ranks, cores and GPUs"
    return finding, f"Choose {what} so that a whole number of tasks fills the nodes.", example


def _on_max_running(facts: Facts) -> _Words:
    remedy = "Raise `max_running`" + (
        ", or ask for fewer nodes." if _fewer_nodes(_worst_job(facts, "max_running")) else "."
    )
    return "was idle because max_running held ready tasks back.", remedy, None


def _on_too_little_time(_: Facts) -> _Words:
    remedy = "Choose a `walltime` that is a little above a multiple of the tasks' `duration`."
    return (
        "was idle because the waiting tasks would not have finished in the time that was left.",
        remedy,
        None,
    )


def _on_staging(_: Facts) -> _Words:
    return "was idle while files were staged.", "Link large inputs in place of copying them.", None


def _on_no_tasks(facts: Facts) -> _Words:
    if not facts.config.idle_seconds or facts.state.ended is None:
        return None
    return "was idle while the job had no tasks.", "Submit work sooner, or lower `idle_timeout`.", None


_FOR_IDLE_TIME: dict[Reason, Callable[[Facts], _Words]] = {
    "tail": _on_the_tail,
    "dependencies": _on_dependencies,
    "launcher_cap": _on_the_cap,
    "packing": _on_packing,
    "max_running": _on_max_running,
    "walltime": _on_too_little_time,
    "staging": _on_staging,
    "no_tasks": _on_no_tasks,
}


def _on_requests(facts: Facts) -> Iterator[Advice]:
    """Yields the advice of `ensemble inspect`, on tasks that used far fewer cores or less memory than they held."""
    found = advice.advise(facts.observer.census(), facts.config)
    paths = {each.example for each in found}
    examples = {task.path: task for task in facts.state.tasks.values() if task.path in paths} if paths else {}
    for each in found:
        example = examples[each.example]
        finding, _, remedy = each.message.partition(". ")
        sentence = advice.sentence(each._replace(example=short_path(example), message=f"{finding}."))
        yield Advice(each.kind, sentence, re.sub(r"\w+_\w+", r"`\g<0>`", remedy), example)


def _on_the_walltime(facts: Facts) -> Iterator[Advice]:
    if len(facts.jobs) != 1 or facts.state.state != DONE:
        return
    job = facts.jobs[0]
    queue, minutes = time_in_queue(job.job, facts.config, facts.now), job.config.job.minutes
    minutes = job.job.size.minutes if job.job.size else minutes
    ran = job.ended - job.started
    if queue and minutes and queue[1] - queue[0] >= max(ran, _LONG_QUEUE_SECONDS) and ran <= 60 * minutes / 3:
        finding = (
            f"The job waited {duration(queue[1] - queue[0])} in the queue, and used {duration(ran)} "
            f"of its {minutes:,} min."
        )
        yield Advice(
            "queue", finding, "With a shorter `walltime`, the batch system can fit it into more gaps."
        )


def _worst_job(facts: Facts, reason: Reason) -> JobSpan:
    return max(facts.jobs, key=lambda job: facts.idle_of[job].seconds.get(reason, 0))


def _weight(span: AttemptSpan) -> float:
    return (span.ended - span.started) * span.attempt.shape.cpus


def _is_in_a_batch_system(job: JobSpan) -> bool:
    return job.config.job.system != "local" and not job.job.is_joined


def _fewer_nodes(job: JobSpan) -> str:
    """Returns the remedy for a job that was larger than its work, if it could have been smaller."""
    if len(job.nodes) < 2 or not _is_in_a_batch_system(job):
        return ""
    may_shrink = job.config.job.system == "slurm" and not job.job.released
    return "Fewer nodes for a longer time would cost less" + (
        ", and `shrink: true` gives idle nodes back." if may_shrink else "."
    )
