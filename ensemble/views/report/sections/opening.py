"""Renders the top of the report: what happened, in a few figures, and what to change next time."""

from collections.abc import Iterator

from ensemble.model.states import DONE
from ensemble.text import count, duration, shorten
from ensemble.views import phrases
from ensemble.views.report.findings import next_time
from ensemble.views.report.findings.facts import Facts
from ensemble.views.report.findings.queues import seconds_covered, time_in_queue
from ensemble.views.report.markup import Html, join, note, section, tag, with_code
from ensemble.views.report.sections.links import Links
from ensemble.views.report.wording import Clock, Unit, percent

_ADVICE_SHOWN = 12
_ADVICE_UNFOLDED = 4
_FAILURES_NAMED = 3


def header(facts: Facts, clock: Clock, links: Links) -> Html:
    state = facts.state
    cards = (
        tag("div", "", tag("dt", "", label), tag("dd", "", value, tag("small", "", detail)))
        for label, value, detail in _figures(facts)
    )
    return join(
        [
            tag("h1", "", facts.config.name, " ", tag("span", f"tag {state.state}", state.state)),
            note(" \u00b7 ".join(_place(facts, clock))),
            tag("dl", "figures", *cards),
            tag("p", "cause", phrases.cause(state.cause)) if state.cause else None,
            *_failures(facts, links),
        ]
    )


def advice(facts: Facts, links: Links) -> Html:
    found = next_time.advise(facts)
    items = [
        tag(
            "li",
            "",
            tag("b", "", each.finding),
            " ",
            tag("span", "", with_code(each.remedy)),
            join([" ", links.task(each.example, "Open an example")]) if each.example else None,
            data_kind=each.kind,
        )
        for each in found[:_ADVICE_SHOWN]
    ]
    if len(found) > len(items):
        items.append(
            tag("li", "", with_code(f"`ensemble inspect --json` has {len(found) - len(items):,} more."))
        )
    first, rest = items[:_ADVICE_UNFOLDED], items[_ADVICE_UNFOLDED:]
    nothing = "The figures support no particular advice" + (" so far." if facts.state.ended is None else ".")
    return section(
        "advice",
        "What to change next time",
        tag("ul", "advice", *first) if first else note(nothing) if facts.attempts else None,
        tag("details", "", tag("summary", "", "More advice"), tag("ul", "advice", *rest)) if rest else None,
    )


def _place(facts: Facts, clock: Clock) -> Iterator[str]:
    config, jobs = facts.config, facts.jobs
    if facts.session.name != config.name:
        yield facts.session.name
    yield config.resource + (", rehearsed" if config.rehearsal else "")
    if sizes := sorted({len(job.nodes) for job in jobs} - {0}):
        nodes = (f"{sizes[0]:,} to " if len(sizes) > 1 else "") + count(sizes[-1], "node")
        yield nodes + (" per job" if len(jobs) > 1 else "")
    if jobs:
        yield f"started {clock.at(min(job.started for job in jobs))}"
    if facts.state.ended is None:
        yield f"as it stood at {clock.at(facts.now)}"


def _figures(facts: Facts) -> Iterator[tuple[str, str, str]]:
    state, jobs, accounts = facts.state, facts.jobs, facts.accounts
    rest = ", ".join([*phrases.counts_not_done(state), *phrases.failed_callback(state)])
    again = sum(task.state == DONE and task.attempts > 1 for task in state.tasks.values())
    otherwise = f"{again:,} after more than one attempt" if again else "none failed"
    yield "Tasks done", f"{state.counts[DONE]:,} of {len(state.tasks):,}", rest or otherwise
    runs = [(job.started, job.ended) for job in jobs]
    queues = list(filter(None, (time_in_queue(job, facts.config, facts.now) for job in state.jobs)))
    ran = seconds_covered(runs) if state.pools else sum(end - start for start, end in runs)
    # While one job runs, another's wait is no delay of its own.
    queued = duration(seconds_covered(queues + runs) - seconds_covered(runs))
    if jobs:
        detail = f"and {queued} in the queue" if queues else "without a queue"
        yield "Run time", duration(ran), f"in {len(jobs):,} jobs, {detail}" if len(jobs) > 1 else detail
    elif queues:
        yield "In the queue", queued, "no job has started"
    if total := accounts.nodes.total:
        unit, busy = Unit.for_node_seconds(total), accounts.nodes.busy
        yield f"Node {unit.name}", unit.of(total), f"{unit.of(busy)} busy, {unit.of(total - busy)} idle"
    for noun, account in (("Cores", accounts.cores), ("GPUs", accounts.gpus)):
        if account.total:
            yield f"{noun} held by tasks", percent(account.busy, account.total), "on average"


def _failures(facts: Facts, links: Links) -> Iterator[Html]:
    groups = [group for group in facts.failures.groups if group.kind == "failed"]
    for group in groups[:_FAILURES_NAMED]:
        first, *others = group.tasks
        if others or group.cause != facts.state.cause:
            who = join([links.task(first), f" and {len(others):,} more" if others else None])
            what = shorten(group.error_line or group.cause.message, 200)
            yield tag("p", "cause", who, " failed: ", tag("code", "", what) if group.error_line else what)
    if rest := sum(len(group.failures) for group in groups[_FAILURES_NAMED:]):
        yield note(tag("a", "", f"{count(rest, 'more task')} failed in other ways.", href="#failures"))
