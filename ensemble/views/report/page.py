"""Puts the report's page together. All but its charts and its long tables can be read without scripts."""

import base64
import hashlib
from importlib.resources import files
from string import Template

import msgspec

from ensemble import __version__
from ensemble.collector import collector_paused
from ensemble.session.directory import Session
from ensemble.views.report.drawing import data
from ensemble.views.report.findings.facts import Facts
from ensemble.views.report.markup import join
from ensemble.views.report.sections import chain, costs, entries, failures, jobs, opening, submissions
from ensemble.views.report.sections.links import Links
from ensemble.views.report.wording import Clock

_STYLES = ("page", "tables", "charts", "task")
_SCRIPTS = (
    "model", "elements", "address", "table", "search", "task_list", "node", "task",
    "chart", "job_lanes", "timeline", "timeline_input", "plot_points", "plot_scale", "plot", "results", "main",
)  # fmt: skip


def render(session: Session, now: float) -> str:
    """Returns the whole page."""
    with collector_paused():
        facts = Facts(session, now)
        clock, links = Clock(now), Links(facts)
        sections = {
            "header": opening.header(facts, clock, links),
            "costs": costs.by_reason(facts),
            "advice": opening.advice(facts, links),
            "chain": chain.render(facts, links),
            "failures": failures.render(facts, links),
            "warnings": failures.warnings(facts),
            "workflow": entries.render(facts, links),
            "submissions": submissions.render(facts, clock, links),
            "jobs": jobs.render(facts, clock),
        }
        numbers = data.gather(facts, links.number_of)
        numbers |= {"selections": links.selections, "zone": {"name": clock.zone, "offset": clock.offset}}
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    footer = f"Ensemble {__version__}, {clock.at(now)}. All times are in {clock.in_full}. {session.directory}"
    return Template(_asset("page.html")).substitute(
        sections,
        # Should a name ever get past the escaping, the browser would still run and fetch nothing.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        title=join([facts.config.name]),
        footer=join([footer]),
        style="\n".join(_asset(f"{name}.css") for name in _STYLES),
        # Within a script element, only "<" can begin something that is not the script's own text.
        data=msgspec.json.encode(numbers).decode().replace("<", "\\u003c"),
        script=script,
    )


def _asset(name: str) -> str:
    return (files("ensemble.views.report") / "browser" / name).read_text(encoding="utf-8")
