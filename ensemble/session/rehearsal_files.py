"""Keeps a rehearsal's staging from replacing the results of real runs."""

import os
from pathlib import Path

from ensemble import paths
from ensemble.session.config import Config
from ensemble.session.directory import Session


class RehearsalFiles:
    """Redirects into the session a rehearsal's writes that would replace a file outside it.

    New files go where they were meant to, since a script may read them after `run()`.
    """

    def __init__(self, session: Session, origin: str) -> None:
        self._session = Path(os.path.realpath(session.directory))
        self._origin = os.path.realpath(origin)
        self._aside = _aside(session)
        self._markers = session.directory / ".staged"

    def is_outside(self, path: Path) -> bool:
        return not paths.real_place(path).is_relative_to(self._session)

    def may_replace(self, path: Path) -> bool:
        """Returns whether an existing file is in the session, or is the rehearsal's own."""
        return not self.is_outside(path) or self._marker(path).exists()

    def target(self, path: Path) -> Path:
        """Returns where to write in place of `path`. A directory is only ever added to."""
        if not os.path.lexists(path) or (path.is_dir() and not path.is_symlink()):
            return path
        if self.may_replace(path):
            return path
        aside = self._aside_path(path)
        aside.parent.mkdir(parents=True, exist_ok=True)
        return aside

    def source(self, path: Path) -> Path:
        """Returns where to read in place of `path`: a later stage is to read what this rehearsal has downloaded."""
        aside = self._aside_path(path)
        return aside if aside.is_file() else path

    def note(self, path: Path) -> None:
        """Records that the rehearsal has written `path`, which it may replace until something else changes it."""
        if self.is_outside(path):
            self._markers.mkdir(exist_ok=True)
            self._marker(path).touch()

    def _marker(self, path: Path) -> Path:
        # On disk, since the client and each pilot stage; and not by name, since files are renamed when whole.
        status = path.lstat()
        return self._markers / f"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"

    def _aside_path(self, path: Path) -> Path:
        if (real := paths.real_place(path)).is_relative_to(self._origin):
            return self._aside / real.relative_to(self._origin)
        return self._aside / "_root" / real.relative_to("/")


def rehearsal_files_of(session: Session, config: Config) -> RehearsalFiles | None:
    return RehearsalFiles(session, config.origin) if config.spares_files else None


def set_aside_warnings(session: Session) -> list[str]:
    """Returns a warning for the user if any file has been set aside."""
    if not (aside := _aside(session)).is_dir():
        return []
    return [f"The rehearsal has left existing files as they were. Its own versions are in {aside}."]


def _aside(session: Session) -> Path:
    return session.directory / "rehearsed"
