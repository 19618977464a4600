"""Says what is to be looked at when a task has ended, and reads the results among the findings."""

from posixpath import join

from ensemble.journal.task_state import TaskState
from ensemble.model.results import Results, rules_digest
from ensemble.worker.protocol import Examine, Findings

_LATE_FILE_SECONDS = 5.0
"""How long a file that another node has written may take to show."""


def order_for(
    task: TaskState, shared: str, stdout: str, from_afar: bool = False, origin: str = ""
) -> Examine | None:
    """Returns what the worker has to find out after the task has succeeded, or None if nothing.

    `stdout` is empty for the node's log. `from_afar` says that the task's ranks are on other nodes than that worker.
    With `origin`, the user's side, its input files are watched.
    """
    spec = task.spec
    watched = [file for file in spec.files if file.is_watched] if spec.files and origin else ()
    if not (spec.creates or spec.results or watched):
        return None
    order = Examine(
        directory=task.directory(shared),
        creates=spec.creates,
        rules=[(rule.name, rule.file, rule.pattern) for rule in spec.results],
        digest=rules_digest(spec.results) if spec.results else "",
        stdout=stdout,
        patience=_LATE_FILE_SECONDS if from_afar else 0,
    )
    if watched:
        order["watched"] = [(f.path, join(origin, f.path), f.modified_ns, f.role == "named") for f in watched]
    return order


def results_in(findings: Findings) -> Results | None:
    if "digest" not in findings:
        return None
    # JSON has made lists of the tuples.
    values = ((name, (v[0],) if isinstance(v, list) else v) for name, v in findings.get("values", ()))
    return Results(findings["digest"], tuple(values), tuple((name, note) for name, note in findings["notes"]))
