"""Takes the results of finished tasks again from their stored output, after an edit of `results`."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import ensemble
from ensemble.exceptions import EnTKError
from ensemble.journal.records import Record, ResultsTaken
from ensemble.journal.task_state import TaskState
from ensemble.model.results import ResultRule, Results, rules_digest
from ensemble.model.states import DONE
from ensemble.model.task import TaskSpec
from ensemble.session import examination, output
from ensemble.session.directory import Session
from ensemble.worker import results
from ensemble.worker.logs import line_prefix
from ensemble.worker.protocol import Examine, Findings

_CHILD = "import sys; sys.path.append(sys.argv[1]); from ensemble.worker.retake import main; main()"


def results_again(session: Session, tasks: Iterable[tuple[TaskState, TaskSpec]]) -> list[Record]:
    """Returns a `ResultsTaken` for each task that is done, and whose results were not taken by its new rules.

    `tasks` has each task as it was run and as it is written now. The records leave the tasks' specs alone.
    """
    now, shared = time.time(), str(session.shared)
    records: list[Record] = []
    outdated: list[tuple[TaskState, Results]] = []
    orders = []
    for task, spec in tasks:
        if task.state != DONE or not task.attempts:
            continue
        if not spec.results:
            records += [ResultsTaken(now, task.spec.uid)] if task.end.results else []
        elif not task.end.results or task.end.results.rules != rules_digest(spec.results):
            kept = _still_valid(task, spec.results)
            names = {name for name, _ in kept.values}
            outdated.append((task, kept))
            orders.append(_order(session, shared, task, spec.results, names))
    for (task, kept), findings in zip(outdated, _take(orders), strict=True):
        found = examination.results_in(findings) or Results()
        records.append(
            ResultsTaken(now, task.spec.uid, Results(found.rules, kept.values + found.values, found.notes))
        )
    return records


def _still_valid(task: TaskState, rules: Sequence[ResultRule]) -> Results:
    """Returns the stored values whose own rule is unchanged. Their file may have been moved or overwritten since."""
    stored = task.end.results
    if not stored or stored.rules != rules_digest(task.spec.results):
        return Results()
    names = {rule.name for rule in rules if rule in task.spec.results}
    return Results(values=tuple(pair for pair in stored.values if pair[0] in names))


def _order(
    session: Session, shared: str, task: TaskState, rules: tuple[ResultRule, ...], known: set[str]
) -> Examine:
    spec, stdout = task.spec, output.path(session, task, "stdout")
    order = Examine(
        directory=task.directory(shared),
        creates=(),
        rules=[(rule.name, rule.file, rule.pattern) for rule in rules if rule.name not in known],
        digest=rules_digest(rules),
        stdout=stdout,
        patience=0,
    )
    if spec.logged and spec.call and os.path.exists(task.stdout(shared)):
        # A pooled process has made the call.
        order["stdout"] = task.stdout(shared)
    elif spec.logged and not spec.stdout:
        order["log"] = stdout, line_prefix(task.log_name, task.attempts, "out"), 0, 0
    return order


def _take(orders: Sequence[Examine]) -> list[Findings]:
    """Returns the findings for each order. A child process that a pattern has killed is followed by another."""
    command = [sys.executable, "-I", "-S", "-c", _CHILD, str(Path(ensemble.__path__[0]).parent)]
    found: list[Findings] = []
    killed: list[Examine] = []
    while len(found) < len(orders):
        given = json.dumps({"orders": orders[len(found) :], "killed": killed})
        try:
            child = subprocess.run(command, input=given.encode(), capture_output=True, check=False)
        except OSError as error:
            raise EnTKError(f"cannot start a process to take the results again: {error.strerror}.") from None
        if child.returncode not in (0, -signal.SIGPROF):
            words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise EnTKError(
                f"the process that takes the results again ended with status {child.returncode}. {words}"
            )
        found += map(json.loads, child.stdout.splitlines())
        if child.returncode and len(found) < len(orders):
            killed.append(orders[len(found)])
            found.append(results.not_taken(killed[-1]))
    return found
