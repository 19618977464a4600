"""Looks at what a task that has exited with status 0 has left, before the pilot hears of its end.

To look at something more, give `Examine` a field for the question and `Findings` one for the answer, answer it in
`_examine`, ask it in `session/examination.py`, and act on it in `pilot/findings.py`.
"""

import errno
import os
import time
from collections.abc import Callable, Sequence
from functools import partial

from ensemble.worker import results, watched_files
from ensemble.worker.file_calls import FileCall, FileCalls
from ensemble.worker.files import refresh
from ensemble.worker.protocol import Ended, Examine, Findings

_HURRIED_SECONDS = 1.5
_NEGLIGIBLE_SECONDS = 0.02
_LOOK_SECONDS = 0.2


class _Examination:
    call: FileCall | None = None

    def __init__(
        self, order: Examine, ended: Ended, then: Callable[[], None], is_hurried: bool, began: float
    ) -> None:
        self.order, self.ended, self.then, self.is_hurried, self.began = order, ended, then, is_hurried, began


class Examiner:
    """Has helpers examine tasks, and adds the `findings` to the news of their ends."""

    def __init__(self, calls: FileCalls) -> None:
        self._calls = calls
        self._open: dict[int, _Examination] = {}
        self._slow = results.SlowPatterns()

    def begin(self, order: Examine, ended: Ended, then: Callable[[], None], hurried: bool = False) -> None:
        """Calls `then` when `ended` is complete."""
        examination = self._open[ended["id"]] = _Examination(order, ended, then, hurried, time.monotonic())
        self._ask(examination, with_results=bool(order["rules"]))

    @property
    def has_slow_patterns(self) -> bool:
        return bool(self._slow)

    def hurry(self, tag: int) -> None:
        """Has the examination of this attempt, if there is one, end within a few seconds."""
        if (examination := self._open.get(tag)) and examination.call:
            examination.is_hurried = True
            self._calls.limit(examination.call, _HURRIED_SECONDS)

    def _ask(self, examination: _Examination, with_results: bool) -> None:
        arguments = examination.order, with_results, self._slow.given_up(examination.order)
        then = partial(self._on_answer, examination, with_results)
        examination.call = self._calls.add(_examine, arguments, then, needs_helper=with_results)
        if examination.is_hurried:
            self._calls.limit(examination.call, _HURRIED_SECONDS)

    def _on_answer(self, examination: _Examination, with_results: bool, findings: Findings | None) -> None:
        order, ended = examination.order, examination.ended
        if with_results and not examination.is_hurried:
            self._slow.note(order, findings.pop("slow", []) if findings else None)
        if findings is None and with_results:  # Its results must not cost the task its success.
            self._ask(examination, with_results=False)
            return
        del self._open[ended["id"]]
        if findings is not None:
            ended["findings"] = findings
        elif order["creates"]:
            ended["findings"] = Findings(unseen=True)
        else:
            ended["findings"] = results.not_taken(order) if order["rules"] else Findings()
        if (seconds := time.monotonic() - examination.began) > _NEGLIGIBLE_SECONDS:
            ended["findings"]["seconds"] = round(seconds, 3)
        examination.then()


def at_once(order: Examine) -> Findings | None:
    """Returns the findings in the helper that has run the task, or None if the `Examiner` has to see to it."""
    began = time.monotonic()
    findings = _examine(order, True, ())
    if "missing" in findings or findings.pop("slow", []):
        return None
    if (seconds := time.monotonic() - began) > _NEGLIGIBLE_SECONDS:
        findings["seconds"] = round(seconds, 3)
    return findings


def _examine(order: Examine, with_results: bool, given_up: Sequence[str]) -> Findings:
    """Returns what there is to say about a task's files. This runs in a helper."""
    if missing := _missing(order["directory"], order["creates"], order["patience"]):
        return Findings(missing=missing)
    findings = _results(order, with_results, given_up)
    if "looks" in order:
        findings["files"] = watched_files.after(order)
    return findings


def _results(order: Examine, with_results: bool, given_up: Sequence[str]) -> Findings:
    if not order["rules"]:
        return Findings()
    if not with_results:
        return results.not_taken(order)
    if order["patience"]:
        _missing(order["directory"], [file for _, file, _ in order["rules"] if file], order["patience"])
    return results.take(order, given_up)


def _missing(directory: str, names: Sequence[str], patience: float) -> list[str]:
    """Returns the names of the files that are not there, after waiting for them for up to `patience` seconds."""
    missing = [name for name in names if not _exists(os.path.join(directory, name))]
    deadline = time.monotonic() + patience
    while missing:
        refresh(sorted({each for name in missing for each in _parents(directory, name)}))
        missing = [name for name in missing if not _exists(os.path.join(directory, name))]
        if not missing or time.monotonic() >= deadline:
            break
        time.sleep(_LOOK_SECONDS)
    return missing


def _parents(directory: str, name: str) -> list[str]:
    parts = name.split("/")
    return [os.path.join(directory, "/".join(parts[:length])) for length in range(len(parts))]


def _exists(path: str) -> bool:
    """Returns whether there is such a file or directory. Opening it asks the file server, which `stat` may not."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY))
    except (OSError, ValueError) as error:
        return getattr(error, "errno", None) not in (errno.ENOENT, errno.ESTALE) and os.path.exists(path)
    return True
