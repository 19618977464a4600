"""Renders where the node hours went: into work, into failed work, and each reason for idle time."""

from collections.abc import Iterator

from ensemble.views.accounts import Account
from ensemble.views.report.findings.facts import Facts
from ensemble.views.report.findings.idle import Reason
from ensemble.views.report.markup import Html, bar, join, note, section, table, tag, with_code
from ensemble.views.report.wording import Unit, percent

_IDLE: dict[Reason, tuple[str, str]] = {
    "dependencies": ("Dependencies", "tasks waited for the ones before them"),
    "tail": ("Tail", "no task was left to start"),
    "launcher_cap": ("Launcher's cap", "tasks would have fitted, but no further launch was allowed"),
    "packing": ("Packing", "ready tasks did not fit what was free, or were about to start"),
    "max_running": ("Limit on copies", "`max_running` held ready tasks back"),
    "walltime": ("Too little time left", "ready tasks would not have finished in the job"),
    "staging": ("Staging", "files were being copied"),
    "retry_pause": ("Retry pauses", "tasks waited for their next attempt"),
    "no_tasks": ("No tasks", "the job waited for more work, or was ending"),
    "lost": ("Lost nodes", "they failed, or never joined"),
    "unknown": ("Not known", "the session does not describe these nodes"),
}
_PARTS = {"work": "Work", "failed": "Failed work", "start_up": "Start-up", "idle": "Other idle time"}


def by_reason(facts: Facts) -> Html:
    total = facts.accounts.nodes.total
    if not total:
        return Html()
    unit = Unit.for_node_seconds(total)
    rows = [
        tag(
            "tr",
            "sum" if not colour else "",
            tag("th", "", title, " ", tag("small", "", with_code(meaning)), scope="row"),
            tag("td", "share", bar([(colour, seconds)], total) if colour else None),
            tag("td", "figure", unit.of(seconds)),
            tag("td", "figure", percent(seconds, total)),
            data_part=part,
            data_seconds=f"{seconds:.3f}",
        )
        for part, colour, title, meaning, seconds in _rows(facts)
    ]
    return section("costs", f"Where the node {unit.name} went", tag("table", "", *rows))


def by_resource(facts: Facts) -> Html:
    """Returns the table that counts nodes, each pool's nodes, cores and GPUs by themselves."""
    if not (total := facts.accounts.nodes.total):
        return Html()
    unit = Unit.for_node_seconds(total)
    nouns = ("Node", "Core", "GPU")
    named = [(f"{noun} {unit.name}", each) for noun, each in zip(nouns, facts.accounts, strict=True)]
    if len(facts.by_pool) > 1:
        named[1:1] = [
            (f"in pool {pool}" if pool else "in no pool", each.nodes) for pool, each in facts.by_pool.items()
        ]
    rows = [[title, *_cells(account, unit)] for title, account in named if account.total]
    meaning = (
        "A node is as busy as the larger of two shares that tasks hold: of its cores, and of its GPUs. "
        "The time in the queue does not count."
    )
    return tag(
        "div", "", table(["", "", *_PARTS.values(), "Total"], rows, texts=2), note(meaning), id="accounts"
    )


def _rows(facts: Facts) -> Iterator[tuple[str, str, str, str, float]]:
    """Yields each row's name, colour, title, meaning and node seconds. A row without a colour sums up the next."""
    nodes = facts.accounts.nodes
    yield "busy", "", "Busy", "", nodes.busy
    yield "work", "work", "Work", "attempts whose work was not lost", nodes.work
    if nodes.failed:
        yield "failed", "failed", "Failed work", "attempts that failed or were cut off", nodes.failed
    yield "idle", "", "Idle", "", nodes.total - nodes.busy
    parts = [("start_up", "Start-up", "until the nodes could take tasks", nodes.start_up)]
    parts += [(reason, *_IDLE[reason], seconds) for reason, seconds in facts.idle.items()]
    for part, title, meaning, seconds in sorted(parts, key=lambda part: -part[3]):
        if seconds >= 0.0005 * nodes.total:
            yield part, "waste", title, meaning, seconds


def _cells(account: Account, unit: Unit) -> Iterator[str]:
    parts = {part: getattr(account, part) for part in _PARTS}
    yield bar(parts.items(), account.total)
    for seconds in parts.values():
        yield join([unit.of(seconds), " ", tag("small", "percent", percent(seconds, account.total))])
    yield unit.of(account.total)
