"""Renders the workflow by entry: its graph with the counts by state, and what each entry's tasks used."""

from itertools import pairwise

from ensemble.model.states import CANCELED, DONE, FAILED, PENDING, RUNNING, WAITING
from ensemble.text import count, duration
from ensemble.views import phrases
from ensemble.views.report.findings.entries import Entry
from ensemble.views.report.findings.facts import Facts
from ensemble.views.report.markup import Html, bar, join, note, section, table, tag
from ensemble.views.report.sections import graph_layout
from ensemble.views.report.sections.graph_layout import Point
from ensemble.views.report.sections.links import Links

_ENTRIES_DRAWN = 60
_ENTRIES_LISTED = 30
_STATES = (DONE, FAILED, CANCELED, RUNNING, WAITING, PENDING)


def render(facts: Facts, links: Links) -> Html:
    entries = [entry for entry in facts.entries.all if entry.tasks]
    if not entries:
        return Html()
    drawn = {entry.number: entry for entry in entries[:_ENTRIES_DRAWN]}
    after = {
        number: [each.number for each in entry.after if each.number in drawn]
        for number, entry in drawn.items()
    }
    words = "Each box stands for all copies of one entry, and lists them when it is chosen."
    if len(entries) > len(drawn):
        words += f" The table of tasks has the other {len(entries) - len(drawn):,} entries too."
    if any(after.values()):
        layout = graph_layout.lay_out(after)
        size = f"width:{layout.width}px;height:{layout.height}px"
        boxes = (
            _box(drawn[number], f"left:{x}px;top:{y}px")
            for number, (x, y) in sorted(layout.corners.items(), key=lambda item: item[1])
        )
        arrows = tag("svg", "", *map(_arrow, layout.arrows), style=size, aria_hidden="true")
        graph = tag("div", "scroll", tag("div", "graph", arrows, *boxes, style=size))
    else:
        graph = tag("div", "boxes", *(_box(entry, None) for entry in drawn.values()))
    return section("workflow", "Workflow", graph, note(words), _usage(facts, links))


def _box(entry: Entry, style: str | None) -> Html:
    counts = entry.counts
    states = ", ".join(f"{counts[state]:,} {state.lower()}" for state in _STATES if counts[state])
    names = [each.name for each in entry.after]
    after = f"after {', '.join(names[:5])}{' and others' if len(names) > 5 else ''}" if names else ""
    return tag(
        "button",
        "entry",
        tag("b", "", phrases.line(entry.name, 200)),
        bar(((state, counts[state]) for state in _STATES), len(entry.tasks)),
        tag("span", "counts", states),
        tag("small", "", after),
        data_entry=entry.number,
        title="\n".join(filter(None, (entry.name, states, after))),
        style=style,
    )


def _arrow(points: list[Point]) -> Html:
    path = "M{} {}".format(*points[0])
    for (x0, y0), (x, y) in pairwise(points):
        path += f"C{(x0 + x) / 2} {y0} {(x0 + x) / 2 - 6} {y} {x} {y}"
    x, y = points[-1]
    return join([tag("path", "", d=path), tag("path", "head", d=f"M{x} {y}l-8 -4v8z")])


def _usage(facts: Facts, links: Links) -> Html:
    def figure(value: float | None) -> str:
        return "" if value is None else phrases.number(value)

    rows = [
        [
            tag("button", "link", phrases.line(each.entry.name, 100), data_entry=each.entry.number),
            f"{each.tasks:,}",
            duration(each.median_seconds),
            links.attempt(
                each.slowest, duration(each.slowest.job.seconds(each.slowest.started, each.slowest.ended))
            ),
            *map(figure, (each.cores_held or None, each.cores_used, each.gpus_held or None)),
            *map(figure, (each.memory_asked_mb or None, each.peak_mb)),
        ]
        for each in facts.usage[:_ENTRIES_LISTED]
    ]
    if not rows:
        return Html()
    heads = [
        "Entry",
        "Done",
        "Median time",
        "Slowest",
        "Cores held",
        "Cores used",
        "GPUs",
        "MB asked",
        "Peak MB",
    ]
    meaning = "Cores and GPUs are means per task. Memory is asked for per rank, and the peak is that of one process."
    if rest := len(facts.usage) - len(rows):
        meaning += f" The table leaves out {count(rest, 'smaller one')}."
    return tag("div", "", tag("h3", "", "Asked for and used"), table(heads, rows), note(meaning), id="usage")
