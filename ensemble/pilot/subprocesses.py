"""Keeps the processes that the pilot itself starts: workers, and a launcher's daemon."""

import os
import signal
import subprocess
import time
from pathlib import Path

from ensemble.pilot import own_worker
from ensemble.worker import process_tags, process_tree
from ensemble.worker.protocol import GRACE_SECONDS
from launch_methods.base import BASH, LauncherCall
from launch_methods.launch import call_lines


class Subprocesses:
    """Starts the pilot's own child processes, notices when one ends, and ends them all at last."""

    def __init__(self, tag: int) -> None:
        self.tag = tag
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._daemons: list[subprocess.Popen[bytes]] = []
        self._may_end: set[str] = set()
        process_tree.adopt_orphans()

    def start(
        self, title: str, call: LauncherCall, directory: Path, daemon: bool = False, may_end: bool = False
    ) -> None:
        """Starts a launcher's call, under a title for messages.

        A daemon is one that does not end by itself when the pilot hangs up. `ended` ignores one that `may_end`.
        """
        for path, text in call.files.items():
            Path(path).write_text(text, encoding="utf-8")
        script = "\n".join(call_lines(call))
        process = subprocess.Popen(
            (BASH, "-c", script),
            stdin=subprocess.DEVNULL,
            cwd=directory,
            env=os.environ | {process_tags.VARIABLE: str(self.tag)},
            start_new_session=True,
        )
        self._processes[title] = process
        if daemon:
            self._daemons.append(process)
        if may_end:
            self._may_end.add(title)

    def start_own_worker(self, contact_file: Path) -> None:
        self._processes["the pilot's own worker"] = own_worker.connect_to(str(contact_file))

    def end_of(self, title: str) -> str | None:
        """Says how that one has ended, if it has."""
        status = self._processes[title].poll()
        return None if status is None else f"{title} ended with status {status}"

    def ended(self) -> str | None:
        """Says which one has ended, if any has that must not."""
        return next(filter(None, map(self.end_of, self._processes.keys() - self._may_end)), None)

    def end_all(self, wait_for_workers: bool) -> None:
        """Ends all of the pilot's descendants.

        `wait_for_workers` gives the workers time to end their tasks and themselves. A lost one would never be
        done.
        """
        others = [process for process in self._processes.values() if process not in self._daemons]
        _wait(others, GRACE_SECONDS + 5 if wait_for_workers else 0)
        for process in self._processes.values():
            if process.poll() is None:
                process_tree.send([-process.pid], signal.SIGTERM, signal.SIGCONT)
        _wait(list(self._processes.values()), GRACE_SECONDS)
        process_tree.end_all()


def _wait(processes: list[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline, pause = time.monotonic() + seconds, 0.0005
    while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
        time.sleep(pause := min(1.1 * pause, 0.01))
