"""Finds out how a task has ended, from its exit status, its report and its error output."""

import re
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ensemble.worker import files
from ensemble.worker.direct import LacksGpu
from ensemble.worker.examination import Examiner
from ensemble.worker.file_calls import FileCalls
from ensemble.worker.logs import Log, line_prefix
from ensemble.worker.memory import MemoryKills
from ensemble.worker.protocol import Ended, RunCommand, Start
from ensemble.worker.task import WorkerTask

STOPPED_EARLY = "it was stopped before it began"
_TAIL_BYTES = 8192
_UNWANTED_SECONDS = 3
_REPLACED = re.compile(r"^replaced\t.*\t(.*)\n", re.MULTILINE)


class _Findings(NamedTuple):
    report: str
    stderr: str
    full: str = ""


class Outcomes:
    """Holds the tasks whose processes are gone until their files have been read, and then reports them."""

    def __init__(
        self, calls: FileCalls, log: Log, memory: MemoryKills, on_ended: Callable[[WorkerTask, Ended], None]
    ) -> None:
        self._calls, self._log, self._memory, self._on_ended = calls, log, memory, on_ended
        self.examiner = Examiner(calls)
        self.tasks: dict[int, WorkerTask] = {}
        """By tag."""

    def add(self, task: WorkerTask, node: str, stuck: bool) -> None:
        order = task.order
        report = _report_in_memory(task, node)
        stderr = task.streams.get(2)
        task.close(self._log)
        known = _Findings(report, stderr.tail.decode(errors="replace") if stderr else "")
        has_files = order["op"] == "start" and not order["script"]
        if not (task.status or has_files or (report and order["stderr"])):
            self._conclude(task, stuck, known, known)
            return
        self.tasks[order["id"]] = task
        arguments = (_paths(order), known, task.status, task.is_launcher, task.stopped)
        task.file_call = self._calls.add(_read_files, arguments, partial(self._conclude, task, stuck, known))
        if task.unwanted:
            self.hurry(task)

    def of_success(self, task: WorkerTask) -> Ended:
        """Returns the news of a task whose helper has found nothing amiss."""
        task.close(self._log)
        ended = Ended(op="ended", id=task.order["id"], status=0, report="", stderr="", usage=task.usage)
        if full := self._log.lack_of_space:
            ended["full"] = full
        return ended

    def hurry(self, task: WorkerTask) -> None:
        """Reports the task soon, with its files or without."""
        if task.file_call:
            self._calls.limit(task.file_call, _UNWANTED_SECONDS)
        else:
            self.examiner.hurry(task.order["id"])

    def _conclude(self, task: WorkerTask, stuck: bool, known: _Findings, found: _Findings | None) -> None:
        tag, status = task.order["id"], task.status
        self.tasks.pop(tag, None)
        report, stderr, full = found or known
        if not (status or report or task.is_launcher):
            stderr = ""
        ended = Ended(op="ended", id=tag, status=status, report=report, stderr=stderr, usage=task.usage)
        if found is None and not status:  # Only the report could show that it has succeeded.
            ended["status"], ended["stderr"] = None, "its report could not be read"
        if full := self._log.lack_of_space or full:
            ended["full"] = full
        if task.interrupted:
            ended["interrupted"] = True
        if stuck:
            ended["stuck"] = True
        if status and not task.stopped:
            killed = status in (-9, 137) or "\t137\t" in report or (task.is_launcher and not report)
            ended["oom"] = killed and self._memory.claim(since=task.started)
        if "examine" in task.order and ended["status"] == 0 and not task.interrupted:
            self._examine(task, ended)
        else:
            self._on_ended(task, ended)

    def _examine(self, task: WorkerTask, ended: Ended) -> None:
        order, examine = task.order, task.order["examine"]
        if not order["stdout"]:
            prefix = line_prefix(order.get("log_name", order["uid"]), order["attempt"], "out")
            examine["log"] = self._log.path, prefix, *self._log.offsets_since(task.log_written)
        self.tasks[order["id"]], task.file_call = task, None
        self.examiner.begin(examine, ended, partial(self._on_examined, task, ended), task.unwanted)

    def _on_examined(self, task: WorkerTask, ended: Ended) -> None:
        del self.tasks[ended["id"]]
        task.exited = time.monotonic()  # A successor's time counts from here.
        self._on_ended(task, ended)


def unstarted(order: Start | RunCommand, why: str) -> Ended:
    return Ended(op="ended", id=order["id"], status=None, report="", stderr=why)


def refused(order: Start | RunCommand, error: OSError | ValueError, node: str) -> Ended:
    """Says why a task could not start. A ValueError is such as a path that this node's locale cannot spell."""
    if isinstance(error, LacksGpu):
        return Ended(
            op="ended", id=order["id"], status=1, report=f"no_gpu\t0\t{node}\t1\t{error}\n", stderr=""
        )
    if not isinstance(error, OSError):
        return unstarted(order, str(error))
    ended = unstarted(order, f"{error.filename}: {error.strerror}" if error.filename else str(error))
    if error.errno in files.FULL:
        ended["full"] = str(error.strerror)
    return ended


def without_replacement(report: str) -> tuple[str, str | None]:
    """Takes out of a lone rank's report the line by which its shell says that the command replaces it.

    Returns the rest, and that line's detail, which is for the command's failure. See `launch_methods.lone_rank`.
    """
    if found := _REPLACED.search(report):
        return report[: found.start()] + report[found.end() :], found[1]
    return report, None


def _report_in_memory(task: WorkerTask, node: str) -> str:
    report = task.reported if task.report is None else files.read_nameless(task.report)
    if task.order["op"] == "start":
        return report
    report, detail = without_replacement(report)
    if task.unpinned:
        report += f"unpinned\t0\t{node}\t0\t{task.unpinned}\n"
    is_the_commands = detail is not None or not task.order.get("has_more_to_do")
    if (status := task.status) and is_the_commands and not task.stopped:
        report += f"command\t0\t{node}\t{128 - status if status < 0 else status}\t{detail or ''}\n"
    return report


class _Paths(NamedTuple):
    sandbox: str
    stderr: str
    report: str = ""
    temporary: str = ""


def _paths(order: Start | RunCommand) -> _Paths:
    if order["op"] == "run":
        return _Paths(order["sandbox"], order["stderr"])
    return _Paths(order["sandbox"], order["stderr"], order["report"], order["temporary"])


def _read_files(paths: _Paths, known: _Findings, status: int, is_launcher: bool, stopped: bool) -> _Findings:
    """Adds what the task's files say to what is known, and removes its temporary ones. This runs in a helper."""
    report = files.read(paths.report) if paths.report else known.report
    stderr = known.stderr
    if paths.temporary:
        import shutil  # Few runs need it, and it loads three compressors.

        shutil.rmtree(paths.temporary, ignore_errors=True)
    # A launcher that exits 0 may still have said that it lost a node.
    if paths.stderr and (status or report or is_launcher):
        stderr = files.read(paths.stderr, _TAIL_BYTES)
    return _Findings(report, stderr, files.lack_of_space(paths.sandbox) if status and not stopped else "")
