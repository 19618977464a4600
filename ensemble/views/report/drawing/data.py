"""Gathers what the page's scripts draw from.

It is in columns, and what repeats is stored once and referred to by number. Times are those of the `Arrangement`.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, get_args

from ensemble.journal.task_state import StageState, TaskState
from ensemble.model.cause import Cause
from ensemble.session.replaced import directory_of
from ensemble.text import printable, shorten
from ensemble.views import job_phrases, phrases
from ensemble.views.outputs import Output
from ensemble.views.report.drawing import results
from ensemble.views.report.drawing.arrangement import Arrangement, rows_of
from ensemble.views.report.drawing.numbering import Numbers
from ensemble.views.report.drawing.placements import Placements
from ensemble.views.report.findings.facts import Facts
from ensemble.views.report.findings.queues import time_in_queue
from ensemble.views.report.wording import one_line, short_stage_path
from ensemble.views.spans import JobSpan, Result

_COLOURS = 6


def gather(facts: Facts, number_of: Mapping[TaskState, int]) -> dict[str, Any]:
    state = facts.state
    queues = {job.number: time_in_queue(job, facts.config, facts.now) for job in job_phrases.listed(state)}
    axis = Arrangement(facts.jobs, list(filter(None, queues.values())), may_overlap=state.pools is not None)
    placements = Placements(axis.places)
    causes: Numbers[Cause | None] = Numbers({None: 0})
    outputs: Numbers[Output] = Numbers()
    read = facts.failures.outputs
    data = {
        "length": axis.length,
        "queueGaps": axis.queue_gaps,
        "jobs": [_job(job, axis, placements) for job in facts.jobs],
        "lanes": _lanes(facts, axis, queues),
        "entries": _entries(facts),
        "tasks": _tasks(facts, number_of, causes),
        "attempts": _attempts(facts, number_of, axis, placements, causes),
        "endings": get_args(Result),
        "outputOf": {at: outputs[read[span]] for at, span in enumerate(facts.attempts) if span in read},
        "results": results.gather(facts.tasks[: len(state.tasks)], facts.entries, str(facts.session.shared)),
        "session": {
            "handle": one_line(phrases.handle(facts.session)),
            "shared": one_line(str(facts.session.shared)),
        },
    }
    return {
        **data,
        **placements.as_json(),
        "outputs": [each.streams for each in outputs],
        "causes": [printable(shorten(phrases.cause(cause), 1000)) if cause else "" for cause in causes],
    }


def _job(job: JobSpan, axis: Arrangement, placements: Placements) -> dict[str, Any]:
    shift, first_row, is_after_a_gap = axis.places[job]
    return {
        "name": one_line(job_phrases.with_pool(job.job)),
        "unix": job.started,
        "start": job.started + shift,
        "ready": job.ready + shift,
        "end": job.ended + shift,
        "afterGap": is_after_a_gap,
        "row": first_row,
        "rows": rows_of(job),
        "nodeEnds": [job.end_of(name) + shift for name in job.nodes],
        "nodes": [one_line(name) for name in job.nodes],
        "kinds": [placements.kinds[kind] for kind in job.nodes.values()],
        "pins": job.config.launch.pin,
    }


def _lanes(
    facts: Facts, axis: Arrangement, queues: Mapping[int, tuple[float, float] | None]
) -> list[list[dict[str, Any]]]:
    """Returns the bars of the jobs, those that never started too, in as few lanes as will hold them."""
    spans, bars = {span.job.number: span for span in facts.jobs}, []
    for number, queue in queues.items():
        if span := spans.get(number):
            start, end = (time + axis.places[span].shift for time in (span.started, span.ended))
        elif queue:
            start = end = axis.at(queue[1])
        else:
            continue
        bars.append((min(axis.at(queue[0]), start) if queue else start, start, end, number))
    lanes: list[list[dict[str, Any]]] = []
    for queued, start, end, number in sorted(bars):
        lane = next((lane for lane in lanes if lane[-1]["end"] <= queued + 1e-5), None)
        if lane is None:
            lanes.append(lane := [])
        name, queue = one_line(job_phrases.with_pool(facts.state.jobs[number - 1])), queues[number]
        waited = queue[1] - queue[0] if queue else None
        granted = min(max(queued, axis.at(queue[1])), start) if queue else start
        lane.append(
            {"name": name, "waited": waited, "queued": queued, "granted": granted, "start": start, "end": end}
        )
    return lanes


def _entries(facts: Facts) -> list[dict[str, Any]]:
    """Describes the entries. Those that cover most of the timeline get the colours."""
    area: defaultdict[int, float] = defaultdict(float)
    for each in facts.attempts:
        area[facts.entries.of[each.task].number] += (each.ended - each.started) * each.attempt.shape.cpus
    largest = sorted(sorted(area, key=lambda number: -area[number])[:_COLOURS])
    colours = {number: colour for colour, number in enumerate(largest)}
    return [
        {"name": one_line(each.name), "colour": colours.get(each.number, _COLOURS)}
        for each in facts.entries.all
    ]


def _tasks(facts: Facts, number_of: Mapping[TaskState, int], causes: Numbers[Cause | None]) -> dict[str, Any]:
    tasks, session, state = facts.tasks, facts.session, facts.state
    stages: Numbers[StageState] = Numbers()
    states: Numbers[str] = Numbers()
    reasons: Numbers[str] = Numbers({"": 0})
    why = {
        task: reasons[f"Submission {each.number}: {printable(reason)}"]
        for each in (facts.submissions if len(facts.submissions) > 1 else ())
        for task, reason in each.reasons.items()
    }
    replaced = [each for each in state.replaced if each.task in number_of]
    sandboxes = {task: task.sandbox(str(session.shared)) for task in tasks if task.spec.sandbox}
    sandboxes |= {
        each.task: str(directory_of(session, each))
        for each in replaced
        if each.number <= state.moved_aside_count
    }
    return {
        "stage": [stages[task.stage] for task in tasks],
        "stagePaths": [one_line(f"{stage.path}/") for stage in stages],
        "shortStagePaths": [one_line(short_stage_path(stage)) for stage in stages],
        "entry": [facts.entries.of[task].number for task in tasks],
        "name": [one_line(task.spec.name) for task in tasks],
        "uid": [one_line(task.spec.uid) for task in tasks],
        "state": [states[task.state] for task in tasks],
        "states": list(states),
        "cause": [causes[task.cause] for task in tasks],
        "why": [why.get(task, 0) for task in tasks],
        "reasons": list(reasons),
        "replaced": {number_of[each.task]: (each.number, printable(each.reason)) for each in replaced},
        "sandbox": {number_of[task]: one_line(path) for task, path in sandboxes.items()},
        "logged": [int(task.spec.logged) for task in tasks],
    }


def _attempts(
    facts: Facts,
    number_of: Mapping[TaskState, int],
    axis: Arrangement,
    placements: Placements,
    causes: Numbers[Cause | None],
) -> dict[str, Any]:
    attempts, endings = facts.attempts, get_args(Result)
    position_of = {job: position for position, job in enumerate(facts.jobs)}
    shifts = {job: place.shift for job, place in axis.places.items()}
    ends = [each.attempt.end for each in attempts]
    return {
        "task": [number_of[each.task] for each in attempts],
        "job": [position_of[each.job] for each in attempts],
        "start": [round(each.started + shifts[each.job], 3) for each in attempts],
        "end": [round(each.ended + shifts[each.job], 3) for each in attempts],
        "ending": [endings.index(each.result) for each in attempts],
        "cause": [causes[end.cause] for end in ends],
        "place": [placements.of(each) for each in attempts],
        "cpu": [end.usage and round(end.usage.cpu_seconds, 2) for end in ends],
        "memory": [end.usage and round(end.usage.peak_mb) for end in ends],
        "unpinned": [int(end.unpinned) for end in ends],
    }
