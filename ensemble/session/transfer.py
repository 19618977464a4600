"""Carries out one entry of a staging list. No half file ever stands under its final name."""

import contextlib
import errno
import os
import shutil
import stat
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ensemble import paths
from ensemble.model.task import FilePlace, Transfer
from ensemble.session.directory import Session
from ensemble.session.rehearsal_files import RehearsalFiles, rehearsal_files_of

_CHUNK_BYTES = 8 * 2**20


class TransferError(Exception):
    """A file could not be staged. The message names the path and the cause."""


def bases(session: Session, origin: str) -> dict[str, str]:
    """Returns the directories that relative staging paths start from, by the name of their base."""
    directory = session.directory
    return {
        "origin": origin,
        "shared": str(session.shared),
        "session": str(directory),
        "sessions": str(directory.parent),
    }


def locate(place: FilePlace, bases: Mapping[str, str]) -> Path:
    if place.base == "reference":
        raise TransferError(f"${place.path.partition('/')[0]} names no task that has run")
    return Path(bases[place.base], place.path)


@dataclass
class Copier:
    """Copies, links and moves files and directories as staging entries ask. Setting `stop` ends a copy early."""

    bases: Mapping[str, str]
    stop: threading.Event = field(default_factory=threading.Event)
    again: bool = False
    """Whether an earlier pilot may have done some of the work."""
    since: float = 0
    """Files that have not changed after this time are left out."""
    rehearsal: RehearsalFiles | None = None

    def execute(self, transfer: Transfer) -> None:
        """Carries out one entry, or raises `TransferError`."""
        source, target = locate(transfer.source, self.bases), locate(transfer.target, self.bases)
        try:
            # A name that is all dots or empty stands for a directory's content.
            name = source.name if transfer.source.path.strip("./") else ""
            if transfer.otherwise and not source.exists():
                source = locate(transfer.otherwise, self.bases)
            if self.rehearsal and transfer.source.base == "origin":
                source = self.rehearsal.source(source)
            if not source.exists():
                moved = target / name if target.is_dir() and (target / name).exists() else target
                if self.again and transfer.action == "move" and moved.exists():
                    return
                raise TransferError(f"cannot {transfer.action} {source}: there is no such file")
            if not transfer.named and (target.is_dir() or transfer.target.path.endswith("/")):
                target /= name
            target.parent.mkdir(parents=True, exist_ok=True)
            if (
                target.exists()
                and target.samefile(source)
                and not (transfer.action != "link" and target.is_symlink())
            ):
                return
            getattr(self, f"_{transfer.action}")(source, target)
        except OSError as error:
            other_path = "" if error.filename in (None, str(source), str(target)) else f" ({error.filename})"
            raise TransferError(
                f"cannot {transfer.action} {source} to {target}: {error.strerror}{other_path}"
            ) from None

    def _link(self, source: Path, target: Path) -> None:
        with _written_atomically(self.rehearsal.target(target) if self.rehearsal else target) as partial:
            partial.symlink_to(paths.as_typed(source.resolve()))
            if self.rehearsal:
                self.rehearsal.note(partial)

    def _move(self, source: Path, target: Path) -> None:
        if self.rehearsal and (self.rehearsal.is_outside(source) or self.rehearsal.is_outside(target)):
            self._copy(source, target)
            if not self.rehearsal.is_outside(source):
                _remove(source)
            return
        try:
            source.replace(target)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.ENOTEMPTY):
                raise
            self._copy(source, target)
            _remove(source)

    def _copy(self, source: Path, target: Path, top: Path | None = None) -> None:
        target = self.rehearsal.target(target) if self.rehearsal else target
        if not source.is_dir():
            if self.since and max((status := source.stat()).st_mtime, status.st_ctime) <= self.since:
                return
            with _written_atomically(target) as partial:
                self._copy_file(source, partial)
                if self.rehearsal:
                    self.rehearsal.note(partial)
        elif target.is_dir() and not target.is_symlink():
            self._copy_content(source, target, top or target)
        else:
            with _written_atomically(target) as partial:
                partial.mkdir()
                self._copy_content(source, partial, top or partial)

    def _copy_content(self, source: Path, target: Path, top: Path) -> None:
        for entry in list(source.iterdir()):
            # The script's directory usually holds the sessions, and so the very copy that is being made.
            if entry.is_dir() and (
                entry.samefile(top)
                or entry.samefile(self.bases["session"])
                or entry.samefile(self.bases["sessions"])
            ):
                continue
            if entry.is_symlink() and not entry.is_file():
                self._link(entry, target / entry.name)  # Following it could lead round in a circle.
            else:
                self._copy(entry, target / entry.name, top)

    def _copy_file(self, source: Path, target: Path) -> None:
        status = source.stat()
        if not (stat.S_ISREG(status.st_mode) or source.samefile(os.devnull)):
            raise TransferError(f"cannot copy {source}: it is neither a file nor a directory")
        with source.open("rb", buffering=0) as reader, target.open("wb") as writer:
            while not self.stop.is_set() and (chunk := reader.read(min(_CHUNK_BYTES, status.st_size + 4096))):
                writer.write(chunk)
        if self.stop.is_set():
            raise TransferError(f"the copy of {source} was stopped")
        target.chmod(stat.S_IMODE(status.st_mode) & 0o775 | stat.S_IWUSR)


@contextlib.contextmanager
def _written_atomically(target: Path) -> Iterator[Path]:
    """Yields a temporary path beside `target`, which replaces it if the block succeeds and is removed if not."""
    partial = target.with_name(f".partial-{os.urandom(6).hex()}")
    try:
        yield partial
        if partial.is_dir() and target.is_symlink():
            target.unlink()
        partial.replace(target)
    except BaseException:
        with contextlib.suppress(OSError):
            _remove(partial)
        raise


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def fetch_outputs(session: Session, origin: str, outputs: Iterable[Transfer]) -> list[str]:
    """Copies those of a run's `outputs` that are there, and returns a warning for each of the others."""
    warnings = []
    copier = Copier(bases(session, origin), rehearsal=rehearsal_files_of(session, session.config()))
    for each in outputs:
        try:
            copier.execute(each)
        except TransferError as error:
            warnings.append(f"outputs: {error}.")
    return warnings
