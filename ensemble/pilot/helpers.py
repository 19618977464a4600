"""The processes that the pilot itself starts: workers, and a launcher's daemon."""

import os
import signal
import subprocess
import time
from collections.abc import Collection
from pathlib import Path

from ensemble.pilot import own_worker
from ensemble.worker import family, marks
from ensemble.worker.protocol import GRACE_SECONDS
from launch_methods.base import BASH, Call
from launch_methods.launch import call_lines


class Helpers:
    def __init__(self, mark: int) -> None:
        self.mark = mark
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._daemons: list[subprocess.Popen[bytes]] = []
        family.adopt_orphans()

    def start(self, title: str, call: Call, directory: Path, daemon: bool = False) -> None:
        """A daemon is one that does not end by itself when the pilot hangs up."""
        for path, text in call.files.items():
            Path(path).write_text(text, encoding="utf-8")
        script = "\n".join(call_lines(call))
        process = subprocess.Popen(
            (BASH, "-c", script),
            stdin=subprocess.DEVNULL,
            cwd=directory,
            env=os.environ | {marks.VARIABLE: str(self.mark)},
            start_new_session=True,
        )
        self._processes[title] = process
        if daemon:
            self._daemons.append(process)

    def start_own_worker(self, contact_file: Path) -> None:
        self._processes["the pilot's own worker"] = own_worker.summon(str(contact_file))

    def has_ended(self, title: str) -> bool:
        return self._processes[title].poll() is not None

    def ended(self, but: Collection[str] = ()) -> str | None:
        """Says which one has ended, if any has that is not among `but`."""
        for title, process in self._processes.items():
            if title not in but and process.poll() is not None:
                return f"{title} ended with status {process.returncode}"
        return None

    def end_all(self, patient: bool) -> None:
        """`patient` if the workers are ending their tasks and themselves. A lost one would never be done."""
        others = [process for process in self._processes.values() if process not in self._daemons]
        _wait(others, GRACE_SECONDS + 5 if patient else 0)
        for process in self._processes.values():
            if process.poll() is None:
                family.send([-process.pid], signal.SIGTERM, signal.SIGCONT)
        _wait(list(self._processes.values()), GRACE_SECONDS)
        family.end_all()


def _wait(processes: list[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
        time.sleep(0.002)
