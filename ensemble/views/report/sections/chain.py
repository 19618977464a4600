"""Renders the chain of tasks that has set the run's length."""

from ensemble.text import count, duration
from ensemble.views.report.findings.chain import Chain, Link
from ensemble.views.report.findings.facts import Facts
from ensemble.views.report.markup import Html, bar, join, note, section, table, tag
from ensemble.views.report.sections.links import Links
from ensemble.views.report.wording import percent

_UNFOLDED = 6
_LINKS_SHOWN = 200
_PARTS = {
    "for_job": ("queue", "Waited for its job"),
    "not_ready": ("start_up", "Not ready"),
    "for_place": ("waste", "Waited for room"),
    "ran": ("work", "Ran"),
}


def render(facts: Facts, links: Links) -> Html:
    if (chain := facts.chain) is None or not chain.seconds:
        return Html()
    shown = chain.links
    if len(shown) > _LINKS_SHOWN:
        longest = set(sorted(range(len(shown)), key=lambda at: -sum(shown[at][1:]))[:_LINKS_SHOWN])
        shown = [link for at, link in enumerate(shown) if at in longest]
    rows = [
        [_name(link, links), *(_seconds(wait, chain) for wait in link[1:-1]), duration(link.ran)]
        for link in shown
    ]
    listing = table(["Task", *(title for _, title in _PARTS.values())], rows)
    if len(rows) > _UNFOLDED:
        title = f"The {len(rows):,} {'longest ' if len(shown) < len(chain.links) else ''}steps, in order"
        listing = tag("details", "", tag("summary", "", title), listing)
    parts = [
        ("failed" if part == "ran" and link.span.is_lost else colour, getattr(link, part))
        for link in chain.links
        for part, (colour, _) in _PARTS.items()
    ]
    if len(shown) < len(chain.links):
        parts = [(colour, chain.sum_of(part)) for part, (colour, _) in _PARTS.items()]
    keys = (
        tag("span", "", tag("i", f"key {colour}"), f"{title.lower()} {duration(chain.sum_of(part))}")
        for part, (colour, title) in _PARTS.items()
        if _seconds(chain.sum_of(part), chain)
    )
    lost = sum(link.ran for link in chain.links if link.span.is_lost)
    lost_key = tag("span", "", tag("i", "key failed"), f"of which lost {duration(lost)}")
    several = sum(each.reopens and not each.goes_on for each in facts.submissions) > 1
    return section(
        "chain",
        "What set the run's length",
        tag("p", "", _in_words(chain)),
        bar(parts, chain.seconds),
        tag("p", "legend", *keys, lost_key if lost else None),
        listing,
        note(f"This is the longest run of the session, from submission {chain.submission.number}.")
        if several
        else None,
    )


def _in_words(chain: Chain) -> str:
    tasks, in_jobs = len({link.span.task for link in chain.links}), chain.seconds_in_jobs
    last = chain.links[-1].span
    cause = last.attempt.end.cause
    is_cut_off = cause is not None and cause.kind in ("walltime", "preempted", "canceled", "pilot")
    what = "The last task" if tasks == 1 else f"A chain of {count(tasks, 'task')}, each after the one before,"
    how = "is still going" if last.result == "running" else "was cut off" if is_cut_off else "ended"
    words = f"{what} {how} {duration(chain.seconds)} after the submission"
    words += ", not counting the time until it was resumed." if chain.was_resumed else "."
    if not in_jobs or how != "ended":
        return words
    ran, waited = chain.sum_of("ran"), chain.sum_of("for_place")
    if ran >= 0.9 * in_jobs:
        return f"{words} It ran for {percent(ran, in_jobs)} of its time in jobs, so more nodes would hardly help."
    if waited >= 0.5 * in_jobs:
        return f"{words} It waited for room for {percent(waited, in_jobs)} of its time in jobs."
    return words


def _name(link: Link, links: Links) -> Html:
    span = link.span
    again = f" attempt {span.attempt.number}" if span.task.attempts > 1 else ""
    return join([links.attempt(span), tag("small", "", again, f" {span.result}" if span.is_lost else None)])


def _seconds(seconds: float, chain: Chain) -> str:
    return duration(seconds) if seconds >= min(0.05, 0.01 * chain.seconds) else ""
