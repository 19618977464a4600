"""Builds a virtual environment from requirements, once for each content."""

import contextlib
import hashlib
import os
import platform
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from ensemble import paths
from ensemble.batch.environment import inherited_environment
from ensemble.client.python.requirements import INCLUDE, LOCAL, unquoted, without_comment
from ensemble.exceptions import Refused
from ensemble.terminal import say
from ensemble.text import duration, printable
from resource_configs import textfile
from resource_configs.regexes import regex

_VARIABLE = "ENSEMBLE_PYTHON_ENVS"
_ABANDONED_SECONDS = 7 * 86400
_INDEX = regex(r"(?:(?:^|\s)-i\s*|index-url[ =]+)['\"]?(\w+://[^'\n]+)")
_BUILD_PRODUCTS = regex(r"\..*|build|sessions|__pycache__|.*\.egg-info")
# These would install somewhere else, or let pip take the client's packages for the environment's.
_MISLEADING = ("PYTHONPATH", "PYTHONHOME", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON")


def redact(text: str) -> str:
    """Removes credentials from the URLs in a text.

    A token may stand in place of the user's name or in the query, where pip does not hide it.
    """
    return re.sub(
        r"(://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"(?<=://)[^\s/]*@|(?<=://)[^\s@/]*:\S*@", "", text)
    )


class Build:
    """Builds one virtual environment with venv and pip, in a directory that is named by a hash of what goes into it."""

    def __init__(
        self, name: str, lines: Sequence[str], python: str, version: str | None, origin: Path, seconds: float
    ) -> None:
        self.version = version
        self._name = name
        self._python = python
        self._origin = origin
        self._seconds = seconds
        self._lines = [_anchored(line.strip(), origin) for text in lines for line in text.splitlines()]
        digest = hashlib.sha256(repr((os.path.realpath(python), version, platform.machine())).encode())
        try:
            self._content = list(_content(sorted(self._lines), origin, origin, set()))
        except OSError as error:
            raise Refused(f"cannot read {error.filename}: {error.strerror}. Check the path.") from None
        digest.update(repr(self._content).encode())
        cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        home = paths.absolute(
            os.path.expanduser(os.environ.get(_VARIABLE) or f"{cache}/ensemble/python_envs")
        )
        self.directory = home / digest.hexdigest()[:20]
        """A link, made last. An environment cannot be moved, and locks are unsafe on shared file systems."""
        self._tail: deque[str] = deque(maxlen=8)
        self._deadline = 0.0

    def run(self, stop: threading.Event) -> None:
        """Builds the environment, unless it is there already."""
        if os.path.exists(self.directory / "bin/python"):
            return
        self._deadline = time.monotonic() + self._seconds
        home = self.directory.parent
        draft = home / f"{self.directory.name}.{os.urandom(4).hex()}"
        self._say(f"building it in {self.directory}")
        try:
            home.mkdir(parents=True, exist_ok=True)
            self._remove_leftovers()
            self._install(draft, stop)
            with contextlib.suppress(FileExistsError):  # Another client was quicker.
                self.directory.symlink_to(draft.name)
        except OSError as error:
            raise Refused(
                f"cannot build it in {home}: {error.strerror}. "
                f"Set {_VARIABLE} to a directory that you can write to and the compute nodes can read."
            ) from None
        finally:
            if os.path.realpath(self.directory) != os.path.realpath(draft):
                shutil.rmtree(draft, ignore_errors=True)

    def _remove_leftovers(self) -> None:
        """Removes what is left by builders that were killed, and by a purge of the file system."""
        if self.directory.is_symlink() and not os.path.exists(self.directory / "bin/python"):
            self.directory.unlink(missing_ok=True)
        for draft in self.directory.parent.glob(f"{self.directory.name}.*"):
            with contextlib.suppress(OSError):
                if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(draft)

    def _install(self, draft: Path, stop: threading.Event) -> None:
        python = str(draft / "bin/python")
        uses_own_pip = self._python == sys.executable and _own_pip_has_python_option()
        bare = ["--without-pip"] if uses_own_pip or not self._lines else []
        self._call([self._python, "-I", "-m", "venv", *bare, str(draft)], stop, None)
        if not self._lines:
            return
        # A site keeps its index in the Python module's own directory, where a new environment would not look.
        if site := next((p for p in (sys.prefix, sys.base_prefix) if os.path.isfile(f"{p}/pip.conf")), None):
            (draft / "pip.conf").symlink_to(f"{site}/pip.conf")
        pip = (
            [sys.executable, "-I", "-m", "pip", "--python", python]
            if uses_own_pip
            else [python, "-I", "-m", "pip"]
        )
        # A file without a name: a requirement may hold a credential, and `ps` shows arguments to everybody.
        with tempfile.TemporaryFile("w") as listed:
            listed.write("\n".join([*self._lines, ""]))
            listed.flush()
            path = f"/proc/{os.getpid()}/fd/{listed.fileno()}"
            options = ["--no-input", "--no-user", "--disable-pip-version-check", "--progress-bar=off"]
            self._call([*pip, "install", *options, "-r", path], stop, pip)

    def _call(self, argv: Sequence[str], stop: threading.Event, pip: Sequence[str] | None) -> None:
        # In a session of its own it has no terminal, so neither git nor ssh can ask for a password.
        with subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=self._origin,
            env=_environment(),
            start_new_session=True,
        ) as process:
            try:
                in_time = self._relay(process, stop)
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
        if stop.is_set():
            raise Refused("the build was interrupted.")
        if in_time and process.returncode == 0:
            return
        log = "".join(f"\n    {line}" for line in self._tail)
        source = f" The index is {self._indexes(pip)}." if pip else ""
        if in_time:
            remedy = "Check the requirements" if pip else "Check that this Python has its venv module"
            raise Refused(f"{'pip' if pip else 'venv'} failed.{source} {remedy}. The end of its log:{log}")
        remedy = (
            "Check that this computer can reach it (pip's index-url and proxy), or raise `timeout`"
            if pip
            else "Python's venv module was still at work. Raise `timeout`"
        )
        limit = duration(self._seconds)
        raise Refused(f"it was not built within its time limit, {limit}.{source} {remedy}.{log}")

    def _relay(self, process: "subprocess.Popen[bytes]", stop: threading.Event) -> bool:
        """Shows the process's output as it comes. Returns True if it has ended by itself, and in time."""
        assert process.stdout is not None
        unread, pipe = b"", process.stdout.fileno()
        while not stop.is_set() and time.monotonic() < self._deadline:
            data = os.read(pipe, 65536) if select.select([pipe], [], [], 0.1)[0] else b""
            over = not data and process.poll() is not None
            *lines, unread = (unread + data + (b"\n" if over else b"")).split(b"\n")
            for line in filter(bytes.strip, lines):
                text = re.sub(
                    r" \((from -r /proc/[^)]*\))\)| of /proc/\S+", "", line.decode(errors="replace")
                )
                self._tail.append(printable(redact(text.rstrip())))
                self._say(self._tail[-1])
            if over:
                return True
            if not data:
                time.sleep(0.005)
        return False

    def _indexes(self, pip: Sequence[str]) -> str:
        """Returns the package indexes that pip uses, in words and without credentials."""
        settings = ""
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            asked = [*pip, "config", "list"]
            done = subprocess.run(
                asked,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=_environment(),
                timeout=30,
                check=True,
            )
            settings = done.stdout.decode(errors="replace")
        # From the weakest source to the strongest: files, variables, the requirements themselves.
        lines = [*sorted(settings.splitlines(), key=lambda line: line.startswith(":env:")), *self._content]
        main = ["https://pypi.org/simple"]
        extra: list[str] = []
        for line in lines:
            if found := _INDEX.search(line):
                (extra if "extra-index-url" in line else main).append(found[1].replace("\\n", " "))
        return redact(", then ".join(dict.fromkeys([main[-1], *extra])))

    def _say(self, line: str) -> None:
        say(f"python_env {self._name}: {line}")


def _environment() -> dict[str, str]:
    kept = {name: value for name, value in inherited_environment().items() if name not in _MISLEADING}
    quiet = {"GIT_TERMINAL_PROMPT": "0", "SSH_ASKPASS_REQUIRE": "never", "PIP_REQUIRE_VIRTUALENV": "0"}
    return kept | quiet


def _own_pip_has_python_option() -> bool:
    """Returns whether this Python's pip can install into another environment, with `--python`.

    That saves installing pip, and works where Debian has left out ensurepip.
    """
    import importlib.metadata  # Slow to import, and seldom needed.

    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("pip"))[:2])) >= (23, 1)
    except importlib.metadata.PackageNotFoundError:
        return False


def _anchored(line: str, origin: Path) -> str:
    """Makes the path of an included file absolute: pip would look for it beside the file that it is given."""
    found = INCLUDE.fullmatch(line)
    return f"{found[1]} {shlex.quote(str(origin / unquoted(found[2])))}" if found else line


def _content(lines: Sequence[str], beside: Path, origin: Path, seen: set[Path]) -> Iterator[str]:
    """Yields all that decides what is installed: the lines, the files that they include, and local packages."""
    for line in map(without_comment, lines):
        if found := INCLUDE.fullmatch(line):
            yield found[1]
            if (file := (beside / unquoted(found[2])).resolve()) not in seen:
                seen.add(file)
                yield from _content(textfile.peek(file).splitlines(), file.parent, origin, seen)
        elif (found := LOCAL.fullmatch(line)) and (path := origin / found[1]).exists():
            yield f"{line} {path.resolve()} {_fingerprint(path)}"
        elif line:
            yield line


def _fingerprint(path: Path) -> str:
    """Hashes a wheel's bytes, or a project's sources and settings; a run's output beside them is left out."""
    files = [path] if path.is_file() else []
    for directory, below, names in os.walk(path):
        below[:] = sorted(name for name in below if not _BUILD_PRODUCTS.fullmatch(name))
        sources = (".py", ".pyx", ".toml", ".cfg", ".c", ".h", ".cpp", ".cu", ".f90")
        files += (Path(directory, name) for name in sorted(names) if name.endswith(sources))
    digest = hashlib.sha256()
    for file in files:
        digest.update(os.fsencode(file) + file.read_bytes())
    return digest.hexdigest()
