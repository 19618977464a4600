"""Renders the table of jobs, each with its time in the queue and its cost."""

from ensemble.journal.jobs import Job
from ensemble.text import duration
from ensemble.views import job_phrases
from ensemble.views.accounts import of_job
from ensemble.views.report.findings.facts import Facts
from ensemble.views.report.findings.queues import time_in_queue
from ensemble.views.report.markup import Html, section, table, tag
from ensemble.views.report.sections import costs
from ensemble.views.report.wording import Clock, Unit, percent

_UNFOLDED = 12


def render(facts: Facts, clock: Clock) -> Html:
    unit = Unit.for_node_seconds(facts.accounts.nodes.total)
    spans, rows = {span.job.number: span for span in facts.jobs}, []
    for job in job_phrases.listed(facts.state):
        span, queue = spans.get(job.number), time_in_queue(job, facts.config, facts.now)
        held = of_job(job, span, facts.now)
        idle = sum(facts.idle_of[span].seconds.values()) if span else 0
        rows.append(
            [
                job_phrases.with_pool(job),
                _standing(job),
                clock.at(job.submitted),
                job_phrases.nodes(job),
                duration(queue[1] - queue[0]) if queue else "",
                duration(span.ended - span.started) if span else "",
                unit.of(held.total) if held.total else "",
                percent(held.total - held.start_up - idle, held.total) if held.total else "",
            ]
        )
    heads = ["Job", "State", "Submitted", "Nodes", "In the queue", "Ran", f"Node {unit.name}", "Busy"]
    listing = table(heads, rows, texts=3) if rows else None
    if len(rows) > _UNFOLDED:
        listing = tag("details", "", tag("summary", "", f"All {len(rows):,} jobs"), listing)
    return section("jobs", "Jobs", listing, costs.by_resource(facts))


def _standing(job: Job) -> str:
    """Returns a job's state, or why it has ended if that is not simply the session's end."""
    return (job_phrases.ending(job) or "ended") if job.ended is not None else job.state.lower()
