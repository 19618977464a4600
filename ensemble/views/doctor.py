"""Renders the findings of `ensemble doctor`."""

import textwrap
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ensemble.text import count, printable
from ensemble.views.picture import WIDTH

_MARGIN = 24


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "FAIL"]
    """A warning is what limits some runs, or cannot be decided from here."""
    subject: str
    text: str
    remedy: str = ""
    mend: dict[str, Any] | None = None
    """The keys of a machine file under which the trouble was seen to be gone."""


def render(finding: Finding) -> str:
    paragraphs = printable(finding.text).splitlines()
    paragraphs += [f"Remedy: {printable(finding.remedy)}"] if finding.remedy else []
    lines = [
        line
        for paragraph in paragraphs
        for line in textwrap.wrap(paragraph, WIDTH - _MARGIN, break_long_words=False, break_on_hyphens=False)
    ]
    return f"{finding.verdict:<6}{finding.subject}".ljust(_MARGIN) + f"\n{'':{_MARGIN}}".join(lines)


def failures(findings: Sequence[Finding]) -> int:
    return sum(finding.verdict == "FAIL" for finding in findings)


def conclusion(findings: Sequence[Finding]) -> str:
    subjects = [finding.subject for finding in findings if finding.verdict == "warn"]
    warnings = count(len(subjects), "warning")
    if failed := failures(findings):
        return f"{count(failed, 'check')} failed" + (f"; {warnings}." if subjects else ".")
    if subjects:
        return f"{warnings} ({', '.join(dict.fromkeys(subjects))}): runs may fail. See the remedies above."
    return "No check failed."


def mending(machine_file: str) -> str:
    """Returns the lines of a machine file as they are to be saved, after what to do with them."""
    return f"Save these lines as my-machine.yaml, and give that file as the `resource`:\n\n{machine_file}"
