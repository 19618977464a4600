"""From what a worker saw of a task's end to its cause, in the user's words."""

import re
import signal

from ensemble.journal.records import Cause
from ensemble.journal.state import TaskState
from ensemble.pilot.events import Event, Noticed, TaskExited
from ensemble.text import printable, shorten
from ensemble.worker.protocol import Ended
from launch_methods import report
from launch_methods.base import LaunchMethod
from launch_methods.layout import Layout
from launch_methods.report import Entry

_NOT_FOUND = re.compile(
    r"command not found|No such file or directory|Permission denied|Is a directory|cannot execute|"
    r"required file not found|bad interpreter|error while loading shared libraries|: not found"
)
# MPI_Abort ends the ranks from outside, so no wrapper lives to report it.
_MPI_ABORT = (
    re.compile(r"MPI_ABORT was invoked on rank (?P<rank>\d+).*?errorcode:? (?P<code>-?\d+)", re.DOTALL),
    re.compile(r"application called MPI_Abort\(\S+ (?P<code>-?\d+)\) - process (?P<rank>\d+)"),
)
_SHELL_PREFIX = re.compile(r"^\S*\.sh: (eval: )?line \d+: ")


def interpret(ended: Ended, task: TaskState, layout: Layout, method: LaunchMethod) -> list[Event]:
    entries = report.parse(ended["report"])
    exit_code, cause = _diagnose(ended, entries, task, layout, method)
    remarks = {entry.kind: entry for entry in reversed(entries)}
    observed = report.observed(entries, layout) if method.picks_cores else None
    exited = TaskExited(task.spec.uid, exit_code, cause, observed, "unpinned" in remarks)
    return [*filter(None, (_warning(entry, task) for entry in remarks.values())), exited]


def _diagnose(
    ended: Ended, entries: list[Entry], task: TaskState, layout: Layout, method: LaunchMethod
) -> tuple[int | None, Cause | None]:
    status, stderr = ended["status"], ended["stderr"]
    if status is None:
        return None, Cause("launcher", f"it could not be started: {printable(stderr)}")
    failures = [entry for entry in entries if entry.kind in report.STEPS]
    if not (status or failures):
        return 0, None
    code = 128 - status if status < 0 else status
    for pattern in _MPI_ABORT:
        if found := pattern.search(stderr):
            rank = int(found["rank"])
            message = f"the program called MPI_Abort with code {found['code']}"
            return int(found["code"]) % 256 or code, Cause("exit", message, rank, layout.node_of(rank))
    if failures:
        return failures[0].status, _from_report(failures[0], task, stderr)
    if method.single_node:
        place = (0 if layout.size == 1 else None), layout.node_of(0)
        if code > 128:
            return code, Cause("signal", f"it was ended by {_signal_name(code - 128)}", *place)
        return code, Cause("exit", f"it exited with status {code}", *place)
    if verdict := method.verdict(stderr):
        place = verdict.rank, None if verdict.rank is None else layout.node_of(verdict.rank)
        if verdict.signal:
            return code, Cause("signal", f"it was ended by {_signal_name(verdict.signal)}", *place)
        return code, Cause("exit", f"{method.name} ended it with status {code}{_last_words(stderr)}", *place)
    return code, Cause("launcher", f"{method.name} failed with status {code}{_last_words(stderr)}")


def _from_report(entry: Entry, task: TaskState, stderr: str) -> Cause:
    status, place = entry.status, (entry.rank, entry.node)
    lines = (_SHELL_PREFIX.sub("", line) for line in stderr.splitlines() if _NOT_FOUND.search(line))
    missing = next(lines, None) if status in (126, 127) else None
    if entry.kind not in ("command", "exit"):
        message = f"{entry.kind} `{_quoted(entry.detail)}` failed with status {status}"
        message += f": {_quoted(missing)}" if missing else ""
        return Cause("pre_exec" if entry.kind.startswith("pre_") else "exit", message, *place)
    if missing:
        if entry.detail.startswith("PATH="):
            remedy = f"The task's pre_exec or environment changed PATH to '{_quoted(entry.detail[5:])}'"
        elif "shared libraries" in missing:
            remedy = "Load its modules in pre_exec, or check LD_LIBRARY_PATH"
        elif "Permission denied" in missing:
            remedy = "Make it executable, with chmod +x"
        else:
            remedy = "Give its full path, or load its module in pre_exec"
        return Cause("not_found", f"{_quoted(missing)}. {remedy}", *place)
    if 128 < status < 128 + signal.NSIG:
        return Cause("signal", f"the command was ended by {_signal_name(status - 128)}", *place)
    return Cause("exit", f"the command exited with status {status}", *place)


def _warning(entry: Entry, task: TaskState) -> Noticed | None:
    where = f"{task.path}, rank {entry.rank} on {entry.node}"
    detail = _quoted(entry.detail)
    if entry.kind == "unpinned":
        message = f"Some ranks run unpinned, since their CPUs are not all open to them ({where}: {detail})."
    elif entry.kind == "gpus":
        message = (
            f"A task sets {detail} ({where}). Each rank gets the GPUs of its placement instead; "
            "to choose them yourself, set gpu_visibility to 'unmanaged'."
        )
    elif entry.kind == "misplaced":
        message = f"The launcher did not follow the plan: {where} ran on {detail}."
    else:
        return None
    return Noticed(entry.kind, message)


def _last_words(stderr: str) -> str:
    lines = [line.strip() for line in stderr.splitlines() if re.search(r"\w", line)]
    lines = [line for line in lines if "lacks support for cpu binding" not in line]
    errors = [
        line
        for line in lines
        if re.search(r"error|fatal|unable|not found|cannot|unrecognized|invalid", line, re.IGNORECASE)
    ]
    return f": {_quoted((errors or lines[-1:])[0])}" if lines else ""


def _signal_name(number: int) -> str:
    try:
        return f"signal {number} ({signal.Signals(number).name})"
    except ValueError:
        return f"signal {number}"


def _quoted(text: str) -> str:
    return shorten(printable(text), 300)
