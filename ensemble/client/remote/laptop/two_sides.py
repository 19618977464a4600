"""Lets the laptop read a workflow whose files are partly its own, and partly the host's.

The workflow is read through a link to the laptop's root. So each path that comes of a relative one or of `{{here}}`
begins with that link, whatever placeholders have made of it, and every other one is the host's.
"""

import contextlib
import glob
import os
import tempfile
from collections.abc import Iterable, Iterator

from ensemble.client.remote import messages, trees
from ensemble.client.remote.laptop.connection import Connection
from ensemble.exceptions import Refused
from ensemble.session import store
from ensemble.workflow import lookups

ONLY_HERE = "An absolute path, or one from `~`, is the host's. To have a file sent, give a relative path."


class TwoSides(lookups.Lookups):
    """Finds a workflow's files on either side, and keeps those of the laptop that its sweeps are made from."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._scratch = tempfile.TemporaryDirectory(prefix="ensemble-")
        scratch = os.path.realpath(self._scratch.name)
        self.top, self._copies, self._home = (f"{scratch}/{name}" for name in ("laptop", "host", "home"))
        os.symlink("/", self.top)
        self._sessions = self.top + os.path.realpath(store.home())
        self._own_home = os.path.expanduser("~")
        self._copy_of: dict[str, str] = {}
        self.tables: set[str] = set()
        self.matches: set[str] = set()
        self.globs: set[tuple[str, str]] = set()

    def close(self) -> None:
        os.unlink(self.top)
        self._scratch.cleanup()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Has the block's workflow look for its files here. Its errors get the paths that the user has written."""
        before, environment = lookups.current, dict(os.environ)
        lookups.current, os.environ["HOME"] = self, self._home
        try:
            yield
        except Refused as error:
            text = str(error).replace(f"{self.top}{self._connection.directory}/", "")
            raise Refused(self.as_written(text.replace(self.top, "").replace(self._copies, ""))) from None
        finally:
            lookups.current = before
            del os.environ["HOME"]
            os.environ.update(environment)

    def as_written(self, text: str) -> str:
        return text.replace(self._home, "~")

    def on_the_laptop(self, path: str) -> str:
        """Returns what one of the host's paths would be here."""
        written = self.as_written(path)
        return self._own_home + written[1:] if written.startswith("~/") else written

    def readable(self, path: str) -> str:
        if trees.is_within(path, self.top):
            return path
        if path not in self._copy_of:
            self._copy_of[path] = self._copy(path)
        return self._copy_of[path]

    def glob(self, pattern: str, directory: str, recursive: bool) -> list[str]:
        if not pattern.startswith("/") or pattern.startswith(self.top):
            names = super().glob(pattern, directory, recursive)
            return [
                name for name in names if not self._is_in_a_session(os.path.join(directory, name), pattern)
            ]
        request = messages.Glob(self.as_written(pattern), recursive)
        found = self._connection.channel.ask(request, messages.Paths).paths
        if not found and glob.glob(self.on_the_laptop(pattern), recursive=recursive):
            raise Refused(f"{pattern} matches nothing on {self._connection.host}, only here. {ONLY_HERE}")
        # The host must not choose files of the laptop to be sent.
        return [path for path in found if path.startswith("/") and self.top not in path]

    def note_table(self, path: str) -> None:
        self.tables.add(path)

    def note_matches(self, pattern: str, directory: str, paths: Iterable[str]) -> None:
        self.matches.update(path for path in paths if trees.is_within(path, self.top))
        if pattern.startswith(f"{self.top}/"):
            self.globs.add((self.top, pattern.removeprefix(f"{self.top}/")))
        elif not pattern.startswith("/"):
            self.globs.add((directory, pattern))

    def _is_in_a_session(self, path: str, pattern: str) -> bool:
        """Returns whether a wildcard has led into the sessions of this computer's own runs."""
        is_named = os.path.basename(self._sessions) in pattern.split("/")
        return not is_named and trees.is_within(os.path.normpath(path), self._sessions)

    def _copy(self, path: str) -> str:
        channel, copy = self._connection.channel, self._copies + os.path.normpath(path)
        channel.ask(messages.Read(self.as_written(path)), messages.File)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        with open(copy, "wb") as stream:
            problem = channel.receive_content(stream.write)
        if problem:
            remedy = ONLY_HERE if os.path.exists(self.on_the_laptop(path)) else "Check the path."
            raise Refused(f"{path}: cannot read it on {self._connection.host}: {problem}. {remedy}")
        return copy
