"""Names, reads and writes the files of one session."""

import contextlib
import errno
import os
import re
import shutil
import time
import zlib
from pathlib import Path
from typing import TypeVar

import msgspec

from ensemble.exceptions import Refused
from ensemble.journal.file import newer
from ensemble.journal.records import FORMAT
from ensemble.model.job import JobHandle
from ensemble.session.config import Config
from ensemble.session.messages import Message
from ensemble.worker import pilot_watchdog

_T = TypeVar("_T")
_MESSAGES: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)


class _Versioned(msgspec.Struct):
    format: int


class Session:
    """Gives access to a session's directory: the paths of its files, its settings, its epochs and its inbox."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.name = directory.name
        self.config_file = directory / "session.json"
        self.journal = directory / "journal.jsonl"
        self.script = directory / "job.sh"
        self.log = directory / "pilot.log"
        self.code = directory / "ensemble.pyz"
        self.inbox = directory / "inbox"
        self.shared = directory / "sandbox"
        self.functions = directory / "functions"
        self.client_heartbeat = directory / "client"
        """A count that rises while the script is alive, and then `gone`."""

    def node_log(self, node: str) -> Path:
        """Returns the log that takes the output of a node's tasks that have no sandbox.

        The launchers' worker is on no node, and has an empty name.
        """
        return self.directory / "logs" / f"{node or 'launched-tasks'}.log"

    def config(self) -> Config:
        if (stored := _read(self.config_file, _Versioned)) and stored.format > FORMAT:
            raise Refused(newer(self.directory, stored.format))
        if (config := _read(self.config_file, Config)) is None:
            raise Refused(f"{self.directory} is not a session: it has no session.json.")
        return config

    def epoch(self, number: int) -> "Epoch":
        return Epoch(self.directory / "epochs" / str(number), number)

    def last_epoch(self) -> "Epoch":
        number = 1
        while self.epoch(number + 1).directory.exists():
            number += 1
        return self.epoch(number)

    def post(self, message: Message) -> None:
        """Puts a message for the pilot into the inbox."""
        write_whole(self.inbox / f"{time.time_ns()}-{os.getpid()}.json", msgspec.json.encode(message))

    def collect(self, keep: bool = False) -> list[Message]:
        """Returns the messages in the inbox, oldest first, and removes them unless told to `keep` them.

        A file that is no message is left there, and ignored.
        """
        messages = []
        for path in sorted(self.inbox.glob("[0-9]*.json")):
            try:
                message = _MESSAGES.decode(path.read_bytes())
                if not keep:
                    path.unlink()
            except (OSError, msgspec.DecodeError):
                continue
            messages.append(message)
        return messages


class Epoch:
    """An epoch is one writer's turn at the journal: that of a job's pilot, or a brief one of a client.

    Its directory is the lock. It also holds the job's id, the pilot's heartbeat and the script's exit status.
    """

    def __init__(self, directory: Path, number: int) -> None:
        self.directory, self.number = directory, number
        self.exit_file = directory / "exit"
        """Written by the batch script as it ends, so that nobody has to wait for the batch system's word."""
        self.setup_file = directory / "setup"
        """Holds the `setup` line that the batch script is running, and is empty afterwards."""
        self.contact = directory / "contact.json"
        """How workers reach the pilot, with the secret; private, and removed at the end."""

    @property
    def pilot_heartbeat(self) -> Path:
        return self.directory / pilot_watchdog.HEARTBEAT

    @property
    def mark(self) -> str:
        """Returns a word that tells this epoch's job from the user's other jobs."""
        session = self.directory.parent.parent
        name = re.sub(r"[^A-Za-z0-9_.-]", "-", session.name)
        return f"ensemble-{self.number}-{name}-{zlib.crc32(os.fsencode(session.parent)):08x}"

    def is_lost(self) -> bool:
        """Returns whether a worker has found that the pilot's node is dead."""
        return (self.directory / pilot_watchdog.LOST).exists()

    def claim(self, owner: str = "") -> bool:
        """Tries to take this epoch for the process `owner`, and returns whether it has.

        Of all who try at once, one wins. A rename is atomic on Lustre and NFS too, and brings the owner along.
        """
        draft = self.directory.with_name(f".{self.number}.{os.urandom(6).hex()}")
        draft.mkdir(parents=True)
        try:
            (draft / "owner").write_text(owner)
            draft.rename(self.directory)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
                return False
            raise
        return True

    def owner(self) -> tuple[str, float]:
        """Returns the process that has claimed the epoch, and when."""
        try:
            return (self.directory / "owner").read_text(), (self.directory / "owner").stat().st_mtime
        except OSError:
            return "", 0

    def disown(self) -> None:
        """Clears the owner but keeps the claim.

        The number must not be used again: a submission that seemed to fail may yet start a job.
        """
        with contextlib.suppress(OSError):
            (self.directory / "owner").write_text("")

    def release(self) -> None:
        """Takes back a claim under which no job was submitted."""
        gone = self.directory.with_name(f".{self.number}.{os.urandom(6).hex()}")
        self.directory.rename(gone)
        shutil.rmtree(gone, ignore_errors=True)

    def job(self) -> JobHandle | None:
        return _read(self.directory / "job.json", JobHandle)

    def set_job(self, job: JobHandle) -> None:
        write_whole(self.directory / "job.json", msgspec.json.encode(job))

    def exit_status(self) -> int | None:
        """Returns the exit status of the batch script, or None if it has not left one."""
        try:
            # A listing refreshes NFS's cached answer that the file was not there.
            return int(self.exit_file.read_text()) if "exit" in os.listdir(self.directory) else None
        except (OSError, ValueError):
            return None


def write_whole(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Writes a file so that readers see all of it or none of it."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as stream:
            stream.write(data)
        partial.replace(path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise


def _read(path: Path, kind: type[_T]) -> _T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Refused(f"{path}: cannot read it: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refused(f"{path}: the file is damaged ({error}). Restore it from a copy.") from None
