"""Names, reads and writes the files of one session."""

import contextlib
import copy
import os
import re
import zlib
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec

from ensemble.exceptions import Refused
from ensemble.journal import segments
from ensemble.journal.jobs import Job
from ensemble.journal.pools import JobSettings
from ensemble.journal.reader import newer
from ensemble.journal.records import FORMAT
from ensemble.session.config import Config, Location
from ensemble.session.host import THIS_HOST, Host
from ensemble.worker import pilot_watchdog

_T = TypeVar("_T")
ALIVE_SECONDS = 5
"""How often a pilot notes that it is alive."""


class _Versioned(msgspec.Struct):
    format: int


class Session:
    """Gives the paths of a session's files, and its settings, as they are seen from one `host`."""

    def __init__(self, directory: Path, host: Host = THIS_HOST) -> None:
        self.directory, self.host = directory, host
        self.name = directory.name
        self.config_file = directory / "session.json"
        self.script = directory / "job.sh"
        self.log = directory / "pilot.log"
        self.code = directory / "ensemble.pyz"
        self.inbox = directory / "inbox"
        self.shared = directory / "sandbox"
        self.staging_logs = directory / "staging"
        self.after_files = directory / "after"
        self.replaced = directory / "replaced"
        self.functions = directory / "functions"
        self.client_heartbeat = directory / "client"
        """A count that rises while the script is alive, and then `gone`."""
        self._job_settings: JobSettings | None = None
        self._logging_job = 0
        self._job_files: dict[str, JobFiles] = {}

    def for_job(self, job: Job) -> "Session":
        """Returns the session as one of its jobs sees it. With pools, each has its own settings and its own log."""
        seen = copy.copy(self)
        seen._job_settings, seen._job_files = job.settings, {}
        if job.has_own_log:
            seen.log = self.directory / job.directory / self.log.name
            seen._logging_job = job.number
        return seen

    def node_log(self, node: str, job: int = 0) -> Path:
        """Returns the log that takes the output of a node's tasks that have no sandbox.

        The launchers' worker is on no node, and has an empty name. With pools, each `job` has its own.
        """
        return Path(self.node_log_text(node, job))

    def node_log_text(self, node: str, job: int = 0) -> str:
        """Returns `node_log` as text. A pilot needs thousands, and a `Path` is slow to make."""
        suffix = f".job{number}" if (number := job or self._logging_job) else ""
        return f"{self.directory}/logs/{node or 'launched-tasks'}{suffix}.log"

    def config(self) -> Config:
        if (stored := self._read_config(_Versioned).format) > FORMAT:
            raise Refused(newer(self.directory, stored))
        config = self._read_config(Config)
        return config.for_job(self._job_settings) if self._job_settings else config

    def write_config(self, config: Config) -> None:
        self.host.disk.write_whole(self.config_file, msgspec.json.encode(config) + b"\n", durable=True)
        self.locations = config.locations

    @cached_property
    def locations(self) -> tuple[Location, ...]:
        """Returns where the session has been, without reading its settings again for each task."""
        return self.config().locations

    def needs(self, file: Path) -> bool:
        """Returns whether a path is that of the session's settings, or lies in its journal."""
        path, directory = file.resolve(), self.directory.resolve()
        is_in_journal = (
            path.is_relative_to(directory / segments.FOLDER) or path == directory / segments.FORMAT_1
        )
        return is_in_journal or path == self.config_file.resolve()

    def job_files(self, directory: str) -> "JobFiles":
        """Returns the files of a job, from the `directory` that the journal gives for it."""
        if directory not in self._job_files:  # A client asks at each of its looks.
            self._job_files[directory] = JobFiles(self, self.directory / directory)
        return self._job_files[directory]

    def _read_config(self, kind: type[_T]) -> _T:
        file = self.config_file
        try:
            return msgspec.json.decode(self.host.disk.read(file), type=kind)
        except FileNotFoundError:
            raise Refused(f"{self.directory} is not a session: it has no session.json.") from None
        except OSError as error:
            raise Refused(f"{file}: cannot read it: {error.strerror}.") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Refused(f"{file}: the file is damaged ({error}). Restore it from a copy.") from None


class JobFiles:
    """Names and reads the files by which one job's script, pilot and workers give signs to others."""

    def __init__(self, session: Session, directory: Path) -> None:
        self.directory, self._session, self._disk = directory, session, session.host.disk
        self.script = directory / "job.sh"
        self.exit_file = directory / "exit"
        """Written by the batch script as it ends, so that nobody has to wait for the batch system's word."""
        self.setup_file = directory / "setup"
        """Holds the `setup` line that the batch script is running, and is empty afterwards."""
        self.programs = directory / "programs.jsonl"
        self.contact = directory / "contact.json"
        """How workers reach the pilot, with the secret; private, and removed at the end."""
        self.alive_file = directory / "alive"
        """Holds the time at which the pilot last wrote it, by the clock of its records."""
        self.deadline_file = directory / "deadline"
        """Holds the time at which the pilot will stop the tasks, for those that began before it moved."""
        self.finished_file = directory / "finished"
        """Written by a pilot that has only the summary left to write, so that no client waits for that."""
        self.pilot_heartbeat = directory / pilot_watchdog.HEARTBEAT

    @property
    def mark(self) -> str:
        """Returns a word that tells this job from the user's other jobs."""
        session = self._session.directory
        name = re.sub(r"[^A-Za-z0-9_.-]", "-", session.name)
        return f"ensemble-{self.directory.name}-{name}-{zlib.crc32(os.fsencode(session.parent)):08x}"

    def is_lost(self) -> bool:
        """Returns whether a worker has found that the pilot's node is dead."""
        return pilot_watchdog.LOST in self.names()

    def mark_as_lost(self) -> None:
        self._disk.write_whole(self.directory / pilot_watchdog.LOST, b"")

    def has_exited(self, listed: list[str] | None = None) -> bool:
        """Returns whether the batch script has ended, or the node that ran it. The files may be `listed` already."""
        names = self.names() if listed is None else listed
        return pilot_watchdog.LOST in names or (
            self.exit_file.name in names and self.exit_status() is not None
        )

    def has_finished(self) -> bool:
        """Returns whether the job has done all that a client has to wait for."""
        return self.has_exited() or self.finished_file.name in self.names()

    def exit_status(self) -> int | None:
        """Returns the exit status of the batch script, or None if it has not left one."""
        try:
            return int(self._disk.read(self.exit_file)) if self.exit_file.name in self.names() else None
        except (OSError, ValueError):
            return None

    def last_sign_of_life(self) -> float:
        """Returns the last time at which the pilot is known to have run, or 0."""
        alive = exited = 0.0
        with contextlib.suppress(OSError, ValueError):
            alive = float(self._disk.read(self.alive_file))
        with contextlib.suppress(OSError):
            exited = self._disk.modified(self.exit_file)
        # The script ends right after its pilot, but the file's time is from another clock, or from a copy.
        return exited if exited and (not alive or alive < exited < alive + 2 * ALIVE_SECONDS) else alive

    def names(self) -> list[str]:
        # Not a look at one name: a host remembers for a while that a file was not there.
        try:
            return self._disk.names(self.directory)
        except OSError:
            return []
