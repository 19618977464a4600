"""Renders each submission, with the tasks that it has had run and why."""

import shlex
from collections.abc import Iterator

from ensemble.text import count, shorten
from ensemble.views import job_phrases
from ensemble.views.report.findings.facts import Facts
from ensemble.views.report.findings.submissions import Submission
from ensemble.views.report.markup import Html, join, note, section, table, tag, with_code
from ensemble.views.report.sections.links import Links
from ensemble.views.report.wording import Clock

_SUBMISSIONS_SHOWN = 100
_UNFOLDED = 3
_REASONS_SHOWN = 12
_JOBS_NAMED = 3


def render(facts: Facts, clock: Clock, links: Links) -> Html:
    every = facts.submissions
    shown = every if len(every) <= _SUBMISSIONS_SHOWN else [every[0], *every[1 - _SUBMISSIONS_SHOWN :]]
    rest = len(every) - len(shown)
    return section(
        "submissions",
        "Submissions",
        *(_submission(each, facts, clock, links) for each in shown),
        note(with_code(f"`ensemble inspect --json` has the other {rest:,}.")) if rest else None,
    )


def _submission(submission: Submission, facts: Facts, clock: Clock, links: Links) -> Html:
    made, number = submission.provenance, submission.number
    counts = [f"{count(len(submission.reasons), 'task')} to run"]
    counts += [f"{submission.kept:,} done and kept"] if submission.kept else []
    counts += [f"{submission.removed:,} removed"] if submission.removed else []
    command = shorten(" ".join(shlex.join(made.command).split()), 200) if made else ""
    head = tag(
        "summary",
        "",
        tag("span", "tag", str(number)),
        " ",
        tag("b", "", ", ".join(counts)),
        " ",
        tag("code", "", command) if command else None,
    )
    groups = submission.by_reason()
    if others := [task for _, tasks in groups[_REASONS_SHOWN:] for task in tasks]:
        groups[_REASONS_SHOWN:] = [("other reasons, which each task shows", others)]
    rows = [
        [reason, links.names(tasks, f"Submission {number}: {reason}"), f"{len(tasks):,}"]
        for reason, tasks in groups
    ]
    return tag(
        "details",
        "",
        head,
        note(join(_circumstances(submission, facts, clock), " \u00b7 ")),
        table(["Why", "Which", "Tasks"], rows, texts=2) if rows else None,
        open=number > len(facts.submissions) - _UNFOLDED,
    )


def _circumstances(submission: Submission, facts: Facts, clock: Clock) -> Iterator[str]:
    yield clock.at(submission.time)
    following = facts.submissions[submission.number : submission.number + 1]
    last = following[0].jobs_before if following else len(facts.state.jobs)
    jobs = [job for job in job_phrases.listed(facts.state) if submission.jobs_before < job.number <= last]
    if jobs:
        yield ", ".join(map(job_phrases.name, jobs)) if len(jobs) <= _JOBS_NAMED else count(len(jobs), "job")
    if (made := submission.provenance) and made.git:
        yield f"git {made.git.commit[:10]}" + (", with uncommitted changes" if made.git.dirty else "")
