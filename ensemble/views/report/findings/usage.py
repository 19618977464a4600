"""Compares, for each entry, what its tasks that are done held with what they used."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from ensemble.model.states import DONE
from ensemble.views.report.findings.entries import Entries, Entry
from ensemble.views.spans import AttemptSpan


class EntryUsage(NamedTuple):
    """Holds figures for one task of an entry. Cores and GPUs are means over the time that its tasks ran."""

    entry: Entry
    tasks: int
    median_seconds: float
    slowest: AttemptSpan
    cores_held: float
    cores_used: float | None
    gpus_held: float
    memory_asked_mb: int
    """The most for one rank, or 0."""
    peak_mb: float | None


def by_entry(entries: Entries, attempts: Sequence[AttemptSpan]) -> list[EntryUsage]:
    """Returns the entries of which a task is done, those that have taken the most core time first."""
    done: dict[Entry, list[AttemptSpan]] = {}
    current = {task for entry in entries.all for task in entry.tasks}
    for span in attempts:
        if span.attempt.state == DONE and span.task in current:
            done.setdefault(entries.of[span.task], []).append(span)
    found = [_usage(entry, spans) for entry, spans in done.items()]
    return sorted(found, key=lambda each: -each.tasks * each.median_seconds * each.cores_held)


def _usage(entry: Entry, spans: Sequence[AttemptSpan]) -> EntryUsage:
    times = [span.job.seconds(span.started, span.ended) for span in spans]
    cores = gpus = weights = cpu_seconds = measured = 0.0
    peaks = []
    for span, seconds in zip(spans, times, strict=True):
        weight = max(seconds, 1e-6)
        weights += weight
        for _, holding in span.job.holdings(span.attempt.shape, span.attempt.layout):
            cores += weight * holding.cores
            gpus += weight * holding.gpus
        if usage := span.attempt.end.usage:
            cpu_seconds += usage.cpu_seconds
            measured += seconds
            peaks.append(usage.peak_mb)
    return EntryUsage(
        entry,
        len(spans),
        median(times),
        spans[times.index(max(times))],
        cores / weights,
        cpu_seconds / measured if measured else None,
        gpus / weights,
        max(rank.memory_mb for shape in {span.attempt.shape for span in spans} for rank in shape.groups),
        max(peaks, default=None),
    )
