"""Turns what a worker saw of a task's end into its cause, in the user's words."""

import re
import signal
from pathlib import Path

from ensemble.journal.task_state import TaskState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause, node_lost
from ensemble.model.program import program_in
from ensemble.pilot import launcher_errors, translations
from ensemble.pilot.core.events import Event, Noticed, TaskExited
from ensemble.pilot.findings import with_findings
from ensemble.text import printable
from ensemble.worker.protocol import Ended
from launch_methods import report
from launch_methods.base import LaunchMethod
from launch_methods.layout import Layout
from launch_methods.report import Entry
from resource_configs.regexes import regex

_NOT_FOUND = regex(
    r"command not found|No such file or directory|Permission denied|Is a directory|cannot execute|"
    r"required file not found|bad interpreter|error while loading shared libraries|: not found"
)
# MPI_Abort ends the ranks from outside, so no wrapper lives to report it.
_MPI_ABORT = (
    regex(r"MPI_ABORT was invoked on rank (?P<rank>\d+).*?errorcode:? (?P<code>-?\d+)", re.DOTALL),
    regex(r"application called MPI_Abort\(\S+ (?P<code>-?\d+)\) - process (?P<rank>\d+)"),
)
# The word for "line", and its place beside the number, depend on the language.
_SHELL_PREFIX = regex(r"^(\S*\.sh|/proc/self/fd/\d+): ?(eval: )?[^:\d]{0,12}\d+[^:\d]{0,12}: ")
_CONDA_ENTRY = regex(r"\b(conda|mamba|micromamba) +(de)?activate\b")
_CONDA_ADVICE = regex(
    r"Run 'conda init'|properly configured to use 'conda|Shell not initialized|Run 'mamba init'"
)
_CONDA_REMEDY = (
    '. Activating needs the shell hook. Put `eval "$(/path/to/conda shell.bash hook)"` before it, for mamba and '
    'micromamba `eval "$(/path/to/micromamba shell hook -s bash)"`; or name the environment in `python_envs` and '
    "give the task `python_env`"
)
_KILLED = 128 + signal.SIGKILL
_TERMINATED = 128 + signal.SIGTERM
_CRASHES = {128 + number for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)}
_SIGNAL_REMEDIES: dict[int, str] = {
    signal.SIGILL: ". It may have been built for another kind of CPU than the compute nodes have",
    signal.SIGXCPU: ". Raise `ulimit -t` in pre_exec",
    signal.SIGXFSZ: ". Raise `ulimit -f` in pre_exec",
}
_SHORTAGES = {
    r"(CUDA|HIP)( error:)? out of memory": "A GPU ran out of memory; share it among fewer ranks",
    r"std::bad_alloc|\bMemoryError\b": "It could not get the memory it asked for; see `mem_per_process`",
    r"fork: (retry: )?Resource temporarily unavailable": "It met the limit on processes; raise `ulimit -u`",
    r"Too many open files": "It met the limit on open files; raise `ulimit -n` in pre_exec",
}


def interpret(
    ended: Ended, task: TaskState, layout: Layout, method: LaunchMethod, oom_node: str | None = None
) -> list[Event]:
    """Returns the events for an attempt's end: any notices, and last its `TaskExited`.

    `oom_node` is where a worker has seen the kernel kill for lack of memory.
    """
    entries = report.parse(ended["report"])
    if ended["stderr"]:
        ended = ended.copy()
        ended["stderr"] = translations.to_english(ended["stderr"], task.spec.recipe)
    exit_code, cause = _diagnose(ended, entries, layout, method)
    if (
        cause
        and cause.kind != "node_lost"
        and (oom_node or launcher_errors.says_out_of_memory(ended["stderr"]))
    ):
        exit_code, cause = _out_of_memory(ended, entries, layout, cause, oom_node)
    remarks = {entry.kind: entry for entry in reversed(entries)}
    observed = report.observed(entries, layout) if method.picks_cores else None
    outcome = "" if ended.get("interrupted") else ended.get("outcome", "")
    end = AttemptEnd(exit_code, cause, outcome=outcome, observed=observed, unpinned="unpinned" in remarks)
    if cause is None and "findings" in ended:
        end = with_findings(end, ended["findings"])
    exited = TaskExited(task.spec.uid, end)
    return [*filter(None, (_warning(entry, task) for entry in remarks.values())), exited]


def was_killed(ended: Ended) -> bool:
    """Returns whether SIGKILL may be what ended a launched task. A rank's wrapper can go with its command."""
    statuses = {entry.status for entry in _failures(report.parse(ended["report"]))}
    return _KILLED in statuses or bool(ended["status"] and statuses <= {_TERMINATED})


def cut_off_by(number: int) -> Cause:
    return Cause("node_lost", f"it was cut off by the batch system's {_signal_name(number)}")


def no_room(place: Path, words: str) -> Cause:
    message = f"the disk or the quota that holds {place} is full ({words})"
    return Cause("pilot", f"{message}. Free some space, then resume the session")


def _failures(entries: list[Entry]) -> list[Entry]:
    """Returns the failed steps, the likely cause first.

    TERM is how launchers end the others, and such a rank can be quicker to say so.
    """
    failures = (entry for entry in entries if entry.kind in report.STEPS)
    return sorted(failures, key=lambda entry: entry.status == _TERMINATED)


def _raised(entries: list[Entry]) -> Entry | None:
    """Returns a function's exception, unless it is only the echo of a rank's death before it."""
    for entry in entries:
        if entry.kind == "raised":
            return entry
        if entry.kind in report.STEPS and entry.status != _TERMINATED:
            break
    return None


def _diagnose(
    ended: Ended, entries: list[Entry], layout: Layout, method: LaunchMethod
) -> tuple[int | None, Cause | None]:
    """Returns the exit code and the cause, which is None if the task has succeeded."""
    status, stderr = ended["status"], ended["stderr"]
    if status is None:
        return None, Cause("launcher", f"it could not be started: {printable(stderr)}", topic="not started")
    if stderr:
        lost = launcher_errors.failed_nodes(stderr).intersection(node for node, _ in layout.nodes())
        if lost:
            first = min(lost)
            return None, node_lost(first)
    failures = _failures(entries)
    if raised := _raised(entries):
        message = launcher_errors.quoted(raised.detail) + _shortage(raised.detail)
        return (1 if status else 0), Cause("exit", message, raised.rank, raised.node, topic=raised.topic)
    if not (status or failures):
        if ended.get("interrupted"):
            return 0, Cause("signal", "it was told to stop before it had finished")
        # srun can exit 0 where every rank has saved its work and done so.
        if method.name == "srun" and not ended.get("spared") and launcher_errors.says_step_canceled(stderr):
            return 0, Cause("node_lost", "Slurm canceled its step")
        return 0, None
    code = 128 - status if status < 0 else status
    # A program may call it because a peer has crashed.
    crashed = bool(failures) and failures[0].status in _CRASHES
    for pattern in _MPI_ABORT:
        if not crashed and (found := pattern.search(stderr)):
            rank = int(found["rank"])
            message = f"the program called MPI_Abort with code {found['code']}"
            return int(found["code"]) % 256 or code, Cause(
                "exit", message, rank, layout.node_of(rank), topic="MPI_Abort"
            )
    # Flux ends the ranks at once, maybe before the MPI has named the rank and the code.
    if "severity=0 PMI_Abort" in stderr and all(entry.status == _TERMINATED for entry in failures):
        return code, Cause("exit", "the program called MPI_Abort, or its MPI did after an error")
    verdict = method.verdict(stderr)
    # A rank that was killed with its wrapper has left no report, unlike those that the launcher then ended.
    unreported = verdict is not None and verdict.signal not in (None, signal.SIGTERM)
    if failures and not (unreported and failures[0].status == _TERMINATED):
        return failures[0].status, _cut_short(failures[0], entries) or _from_report(failures[0], stderr)
    if method.single_node:
        place = (0 if layout.size == 1 else None), layout.node_of(0)
        if 128 < code < 128 + signal.NSIG:
            return code, _ended_by(code - 128, *place)
        return code, _exited(f"it exited with status {code}", _shortage(stderr), *place)
    words, node, topic = launcher_errors.explain(stderr, layout, method.name)
    if verdict:
        place = verdict.rank, None if verdict.rank is None else layout.node_of(verdict.rank)
        if verdict.unfinalized:
            return code, Cause("exit", "it ended without MPI_Finalize, while other ranks still ran", *place)
        if verdict.signal:
            return 128 + verdict.signal, _ended_by(verdict.signal, *place)
        return code, Cause(
            "exit", f"{method.name} ended it with status {code}{words}", *place, topic=topic or "status"
        )
    return code, Cause(
        "launcher", f"{method.name} failed with status {code}{words}", node=node, topic=topic or "status"
    )


def _exited(what: str, remedy: str, rank: int | None, node: str | None) -> Cause:
    return Cause("exit", what + remedy, rank, node, topic=f"status{remedy}")


def _ended_by(number: int, rank: int | None, node: str | None) -> Cause:
    return Cause("signal", f"it was ended by {_signal_name(number)}", rank, node)


def _out_of_memory(
    ended: Ended, entries: list[Entry], layout: Layout, otherwise: Cause, node: str | None
) -> tuple[int, Cause]:
    """Returns the exit code and the cause for a kill for lack of memory, with its rank if that can be found.

    Other ranks may have failed first, on losing their peer.
    """
    killed = [entry for entry in _failures(entries) if entry.status == _KILLED]
    killed.sort(key=lambda entry: entry.node != node)
    rank = killed[0].rank if killed else launcher_errors.memory_victim(ended["stderr"])
    if rank is None and (node is None or otherwise.node == node):
        rank = otherwise.rank
    message = (
        "it was killed for using too much memory. Set `mem_per_process` to what a rank needs, "
        "so that fewer share a node"
    )
    if layout.size > 1:
        message += "; or, in a job, spread the task over more nodes"
    return _KILLED, Cause("out_of_memory", message, rank, node if rank is None else layout.node_of(rank))


def _shortage(stderr: str) -> str:
    return next((f". {remedy}" for sign, remedy in _SHORTAGES.items() if re.search(sign, stderr)), "")


def _cut_short(failure: Entry, entries: list[Entry]) -> Cause | None:
    """Returns the cause, if the failed step has ended the shell with status 0, though more was to run."""
    endings = [entry.detail for entry in entries if entry.kind == "cut_short" and entry.rank == failure.rank]
    if not endings:
        return None
    how = "" if endings[0] in ("", failure.detail) else f" ({launcher_errors.quoted(endings[0])})"
    if failure.kind == "exit":
        message = f"a file that the command sources ended the shell{how}, so the rest never ran"
        return Cause(
            "exit", f"{message}. End that file with `return`", failure.rank, failure.node, topic="cut short"
        )
    is_before = failure.kind.startswith("pre_")
    rest = "the command" if is_before else "later entries"
    if re.search(r"\bexec ", endings[0]):
        remedy = "`exec` replaces the shell. Leave it out"
        if is_before:
            remedy += "; what is to run the command belongs in `prefix`"
    else:
        remedy = f"End a sourced file with `return`. To skip {rest}, write `exit 0` in the entry itself"
    message = (
        f"{failure.kind} `{launcher_errors.quoted(failure.detail)}` ended the shell{how}, so {rest} never ran"
    )
    topic = f"cut short by {failure.kind} {program_in(failure.detail)}"
    return Cause(
        "pre_exec" if is_before else "exit", f"{message}. {remedy}", failure.rank, failure.node, topic=topic
    )


def _missing_program(stderr: str) -> str | None:
    """Returns the line that says why a program could not be started, for a status that means so."""
    lines = stderr.splitlines()
    known = [line for line in lines if _NOT_FOUND.search(line)]
    # In a language that could not be translated, it is the shell's last error.
    shell_errors = [line for line in reversed(lines) if _SHELL_PREFIX.match(line)]
    return next((_SHELL_PREFIX.sub("", line) for line in (*known, *shell_errors)), None)


def _from_report(entry: Entry, stderr: str) -> Cause:
    status, place = entry.status, (entry.rank, entry.node)
    if entry.kind == "no_gpu":
        message = (
            f"the command was not started, since a rank lacks a GPU: {launcher_errors.quoted(entry.detail)}. Remove "
            "options for GPUs from `launcher_options`, or check the machine with `ensemble doctor --probe`"
        )
        return Cause("launcher", message, *place, topic=entry.kind)
    missing = _missing_program(stderr) if status in (126, 127) else None
    lacks_hook = _CONDA_ADVICE.search(stderr) or (missing and _CONDA_ENTRY.search(entry.detail))
    conda_remedy = _CONDA_REMEDY if lacks_hook else ""
    if entry.kind not in ("command", "exit"):
        message = f"{entry.kind} `{launcher_errors.quoted(entry.detail)}` failed with status {status}"
        if missing:
            message += f": {launcher_errors.quoted(missing)}"
        topic = f"{entry.kind} {program_in(entry.detail)}"
        return Cause(
            "pre_exec" if entry.kind.startswith("pre_") else "exit",
            message + conda_remedy,
            *place,
            topic=topic,
        )
    if missing:
        if entry.detail.startswith("PATH="):
            topic = "changed PATH"
            remedy = f"The task's pre_exec or environment changed PATH to '{launcher_errors.quoted(entry.detail[5:])}'"
        elif "shared libraries" in missing:
            topic, remedy = "libraries", "Load its modules in pre_exec, or check LD_LIBRARY_PATH"
        elif "Permission denied" in missing:
            topic, remedy = "permission", "Make it executable, with chmod +x"
        else:
            topic, remedy = "missing", "Give its full path, or load its module in pre_exec"
        return Cause("not_found", f"{launcher_errors.quoted(missing)}. {remedy}", *place, topic=topic)
    if 128 < status < 128 + signal.NSIG:
        remedy = _SIGNAL_REMEDIES.get(status - 128) or _shortage(stderr)
        return Cause("signal", f"the command was ended by {_signal_name(status - 128)}{remedy}", *place)
    return _exited(f"the command exited with status {status}", conda_remedy or _shortage(stderr), *place)


def _warning(entry: Entry, task: TaskState) -> Noticed | None:
    where = f"{task.path}, rank {entry.rank} on {entry.node}"
    detail = launcher_errors.quoted(entry.detail)
    if entry.kind == "unpinned":
        message = f"Some ranks run unpinned, since their CPUs are not all open to them ({where}: {detail})."
    elif entry.kind == "gpus":
        change = f"unsets {detail.partition('=')[0]}" if detail.endswith("=(unset)") else f"sets {detail}"
        message = (
            f"A task {change} ({where}). Each rank gets the GPUs of its placement instead, and none if it asks "
            "for none; to choose them yourself, set `gpu_visibility: unmanaged`."
        )
    elif entry.kind == "skipped":
        message = (
            f"The command of {task.path} was skipped, since its {detail} says `exit 0`; the task counts as done. "
            "Each task that is skipped says so in its stderr."
        )
    elif entry.kind == "misplaced":
        message = f"The launcher did not follow the plan: {where} ran on {detail}."
    else:
        return None
    return Noticed(entry.kind, message)


def _signal_name(number: int) -> str:
    try:
        return f"signal {number} ({signal.Signals(number).name})"
    except ValueError:
        return f"signal {number}"
