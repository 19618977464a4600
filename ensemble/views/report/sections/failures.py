"""Renders the groups of failures, with their output, and the session's warnings."""

from collections.abc import Iterator

from ensemble.text import count, shorten
from ensemble.views import phrases
from ensemble.views.report.findings.facts import Facts
from ensemble.views.report.findings.failures import OUTPUTS_READ, Group, Outcome
from ensemble.views.report.markup import Html, join, note, section, tag, with_code
from ensemble.views.report.sections.links import Links

_GROUPS_SHOWN = 20
_PIPELINES_SHOWN = 8
_WARNINGS_SHOWN = 20
_OUTCOMES: dict[Outcome, str] = {
    "recovered": "recovered",
    "failed": "failed in the end",
    "canceled": "canceled in the end",
    "unfinished": "not finished yet",
    "removed": "no longer in the workflow",
}


def render(facts: Facts, links: Links) -> Html:
    groups = facts.failures.groups
    final = [group for group in groups if group.kind in ("failed", "canceled")]
    earlier = list(_groups(groups[len(final) :], facts, links))
    return section(
        "failures",
        "Failures",
        *_of_pipelines(facts),
        *_groups(final, facts, links),
        tag("h3", "", "Earlier attempts") if earlier else None,
        *earlier,
    )


def warnings(facts: Facts) -> Html:
    found = phrases.warnings(facts.state)
    items = [tag("li", "", each) for each in found[:_WARNINGS_SHOWN]]
    if len(found) > len(items):
        items.append(
            tag("li", "", with_code(f"`ensemble inspect --json` has {len(found) - len(items):,} more."))
        )
    return section("warnings", "Warnings", tag("ul", "", *items) if items else None)


def _of_pipelines(facts: Facts) -> Iterator[Html]:
    broken = [(each.name, each.cause) for each in facts.state.pipelines.values() if each.cause]
    for name, cause in broken[:_PIPELINES_SHOWN]:
        head = tag(
            "summary", "", tag("span", "tag failed", f"pipeline {name}"), " ", shorten(cause.message, 600)
        )
        yield tag("details", "", head, tag("pre", "", cause.details) if cause.details else None, open=True)
    if len(broken) > _PIPELINES_SHOWN:
        yield note(f"{count(len(broken) - _PIPELINES_SHOWN, 'more pipeline')} failed.")


def _groups(groups: list[Group], facts: Facts, links: Links) -> Iterator[Html]:
    for number, group in enumerate(groups[:_GROUPS_SHOWN]):
        yield _group(group, facts, links, is_unfolded=number < 3 and group.kind == "failed")
    if rest := list(dict.fromkeys(task for group in groups[_GROUPS_SHOWN:] for task in group.tasks)):
        yield note("In other ways: ", links.names(rest, "Failed in other ways"))


def _group(group: Group, facts: Facts, links: Links, is_unfolded: bool) -> Html:
    size, message = len(group.failures), shorten(phrases.cause(group.cause), 600)
    label = f"{size:,} {group.kind}" if group.kind != "replaced" else f"{size:,} before an edit"
    title = shorten(group.error_line or group.cause.message, 80)
    if group.kind in ("failed", "canceled"):
        ending, names = "", [tag("p", "", links.names(group.tasks, title))]
    else:
        outcomes = group.outcomes(facts.state)
        ending = ", ".join(f"{count(len(tasks), 'task')} {_OUTCOMES[how]}" for how, tasks in outcomes.items())
        names = [
            tag("p", "", f"{_OUTCOMES[how].capitalize()}: ", links.names(tasks, f"{title}: {_OUTCOMES[how]}"))
            for how, tasks in outcomes.items()
        ]
    head = tag(
        "summary",
        "",
        tag("span", f"tag {group.kind}", label),
        " " if group.has_one_message else " For example: ",
        message,
        tag("code", "error", group.error_line) if group.error_line else None,
        tag("small", "ending", ending) if ending else None,
    )
    return tag("details", "", head, *names, *_output(group, facts, links), open=is_unfolded)


def _output(group: Group, facts: Facts, links: Links) -> Iterator[Html]:
    span = group.failures[0].span
    if span is None or group.kind == "canceled":
        return
    if group.output is None:
        command = f"ensemble inspect {phrases.handle(facts.session)} {span.task.spec.uid}"
        yield note(
            f"The report holds the output of {OUTPUTS_READ:,} failed attempts, and not of these, so their errors "
            "may differ. It is in each task's sandbox. To see the first one's: ",
            tag("code", "", command),
        )
        return
    whose = join(
        [links.attempt(span), f", attempt {span.attempt.number}" if span.task.attempts > 1 else None]
    )
    for name, text in group.output.streams:
        yield note(f"The end of the {name} of ", whose, ":")
        yield tag("pre", "", text)
    if not group.output.streams:
        yield note("No output was found of ", whose, ".")
