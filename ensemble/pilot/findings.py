"""Turns what a worker has found among a task's files into the end of its attempt."""

from msgspec.structs import replace

from ensemble.model.attempt import AttemptEnd, SeenFile
from ensemble.model.cause import Cause
from ensemble.session.examination import results_in
from ensemble.text import printable, shorten
from ensemble.worker.protocol import Findings

_FILES_NAMED = 3


def with_findings(end: AttemptEnd, findings: Findings) -> AttemptEnd:
    """Returns the end of an attempt that has succeeded, as far as its exit status and its report can tell."""
    if seconds := findings.get("seconds"):
        end = replace(end, examined=seconds)
    if missing := findings.get("missing"):
        named = ", ".join(shorten(printable(name), 200) for name in missing[:_FILES_NAMED])
        more = f" and {len(missing) - _FILES_NAMED:,} more" if len(missing) > _FILES_NAMED else ""
        message = (
            f"it exited with status 0, but has not created {named}{more}. "
            "See its output for why, or correct `creates`"
        )
        return replace(end, cause=Cause("missing_output", message, topic="not created"), outcome="")
    if findings.get("unseen"):
        message = "it exited with status 0, but the file system did not say whether it has created its files"
        return replace(end, cause=Cause("missing_output", message), outcome="")
    files = tuple(SeenFile(*each) for each in findings.get("files", ()))
    return replace(end, results=results_in(findings), files=files)
