"""Gives the session layer all that lies outside the process: files, clocks, other processes and the batch systems.

The simulator in the tests replaces this class, and so runs the real code on hosts whose files lag and clocks differ.
"""

import contextlib
import threading
import time
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from ensemble.batch import local
from ensemble.batch.base import BatchError, BatchSystem
from ensemble.batch.environment import inherited_environment
from ensemble.batch.registry import SYSTEMS, with_job_variables
from ensemble.journal.disk import DISK, Disk
from ensemble.model.job import JobHandle


class Host:
    """Stands for the computer that this process runs on."""

    disk: Disk = DISK
    systems: Mapping[str, BatchSystem] = SYSTEMS

    def name(self) -> str:
        return local.node_name()

    def time(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def wait(self, stop: threading.Event, seconds: float) -> bool:
        """Sleeps until `stop` is set or the time is up, and returns whether it is set."""
        return stop.wait(seconds)

    def process_id(self) -> str:
        return local.own_id()

    def this_process(self) -> JobHandle:
        """Returns what others can ask about in order to learn whether this process is alive."""
        return JobHandle("local", self.process_id(), inside=self.enclosing_job())

    def enclosing_job(self) -> JobHandle | None:
        """Returns the batch job that this process is part of."""
        return _enclosing_job()

    def start_here(self, script: Path, log: Path) -> JobHandle:
        """Runs a batch script inside the job that this process is part of."""
        return JobHandle("local", local.start(script, log, inherited_environment()))


@cache
def _enclosing_job() -> JobHandle | None:
    for system in with_job_variables():
        with contextlib.suppress(BatchError):
            if job := system.current_job():
                return system.handle_of(job)
    return None


THIS_HOST = Host()
