"""Copies the pilot's and the workers' code into the session, so that an upgrade cannot reach a queued job."""

import contextlib
import importlib.util
import marshal
import os
import shlex
import struct
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path

import ensemble
import launch_methods
import resource_configs
from ensemble import paths, standby
from ensemble.journal.disk import DISK
from ensemble.session import zip_archive
from launch_methods.base import BASH

_CLIENT_ONLY = {
    f"ensemble/{part}"
    for part in ("adapters", "cli", "client", "entk", "mirrors", "tools", "views", "workflow")
}
_LOADER_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD")
_CLIENTS_LIBRARIES = "_ens_libraries"
_UNCHECKED = importlib.util.MAGIC_NUMBER + struct.pack("<IQ", 1, 0)
"""The header of bytecode that is not compared with its source."""
_MAIN = """\
import gc
import os
import sys
import zipimport


class Importer(zipimport.zipimporter):
    def get_filename(self, name):
        # The library reads a whole module in order to name its file, and then again to run it.
        stem = os.path.join(self.archive, self.prefix, name.rpartition(".")[2])
        return stem + ("/__init__.py" if self.is_package(name) else ".py")


sys.path_hooks[sys.path_hooks.index(zipimport.zipimporter)] = Importer
gc.disable()  # Imports make no garbage.
if sys.argv[1] == "pilot":
    from ensemble.pilot import own_worker

    own_worker.start_early()
# The loader has read the client's values. Tasks are to get those that the job's `setup` has left.
for name in {loader_variables!r}:
    left = os.environ.pop("_ens_left_" + name, None)
    if left:
        os.environ[name] = left[1:]
    elif left is not None:
        os.environ.pop(name, None)
if sys.argv[1] == "worker":
    os.environ.pop({clients_libraries!r}, None)
    from ensemble.worker.main import main
elif sys.argv[1] == "summary":
    sys.path += {path!r}
    from ensemble.summary.main import main
else:
    sys.path += {path!r}
    sys.modules["ssl"] = None  # asyncio would import it, for nothing.
    from ensemble.pilot.main import main
gc.freeze()
gc.enable()
status = main(sys.argv[2:])
sys.stdout.flush()
sys.stderr.flush()
os._exit(status)  # Freeing a large workflow would keep the job alive for seconds.
"""


def write(archive: Path) -> None:
    """Writes the code as a zip archive, and beside it the script that starts it."""
    # The client's search path is where the pilot finds msgspec and psutil.
    path = [str(paths.absolute(entry)) for entry in sys.path]
    main = _MAIN.format(path=path, loader_variables=_LOADER_VARIABLES, clients_libraries=_CLIENTS_LIBRARIES)
    files, last_change = [("__main__.py", main.encode())], 0  # First, where `pilot/preload.py` looks for it.
    for package in (ensemble, launch_methods, resource_configs):
        for name, file in _sources(package.__name__, package.__path__[0]):
            source, status = _read(file)
            files += (name, source), (f"{name}c", _bytecode(file, status))
            last_change = max(last_change, status.st_ctime_ns)
    DISK.write_whole(archive, zip_archive.of(files))
    standby.offer_to(str(archive.parent), last_change)
    DISK.write_whole(_starter(archive), os.fsencode(_starter_text(archive)))


def _starter(archive: Path) -> Path:
    return archive.with_name("start.sh")


def _starter_text(archive: Path) -> str:
    """Returns a script that starts this Python as the client was started, whatever modules the job has loaded."""
    lines = [
        "#!/bin/bash",
        "# Starts the pilot or a worker, with the libraries that the client's Python has.",
    ]
    for name in _LOADER_VARIABLES:
        lines.append(f"export _ens_left_{name}=${{{name}+=${name}}}")
        lines.append(
            f"export {name}={shlex.quote(os.environ[name])}" if name in os.environ else f"unset {name}"
        )
    lines.append(f"export {_CLIENTS_LIBRARIES}=${{LD_LIBRARY_PATH-}}")
    # Isolated, since a `module load` may set PYTHONHOME or PYTHONPATH for another Python.
    python = shlex.join([sys.executable, "-I", "-S"])
    return "\n".join([*lines, f'exec {python} "${{0%/*}}/{archive.name}" "$@"', ""])


@cache
def library_variables() -> dict[str, str]:
    """Returns, in the pilot, what a Python call needs in order to start where `setup` has unloaded its Python."""
    left = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    lacking = [
        entry for entry in os.environ.get(_CLIENTS_LIBRARIES, "").split(":") if entry and entry not in left
    ]
    return {"LD_LIBRARY_PATH": ":".join(filter(None, [*left, *lacking]))} if lacking else {}


def _sources(package: str, directory: str) -> Iterator[tuple[str, str]]:
    """Yields each module's name in the archive, and its file. Hundreds of `Path` objects would be slow."""
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        name = f"{package}/{entry.name}"
        if name.endswith(".py"):
            yield name, entry.path
        elif entry.is_dir() and entry.name != "__pycache__" and name not in _CLIENT_ONLY:
            yield from _sources(name, entry.path)


def _read(file: str) -> tuple[bytes, os.stat_result]:
    """Returns a file's content and status, in half the system calls that `open` would make."""
    descriptor = os.open(file, os.O_RDONLY)
    try:
        status, content = os.fstat(descriptor), b""
        while len(content) < status.st_size and (more := os.read(descriptor, status.st_size)):
            content += more
        return content, status
    finally:
        os.close(descriptor)


def _bytecode(file: str, status: os.stat_result) -> bytes:
    """Returns a module's `.pyc` for the archive.

    Nothing is cached for an archive, so every worker would compile it again. Another Python ignores this.
    """
    current = importlib.util.MAGIC_NUMBER + struct.pack("<III", 0, int(status.st_mtime), status.st_size)
    with contextlib.suppress(OSError):
        cached, _ = _read(importlib.util.cache_from_source(file, optimization=""))
        if cached.startswith(current):
            return _UNCHECKED + cached[len(current) :]
    # This writes the cache for the next time, where it can.
    return _UNCHECKED + marshal.dumps(SourceFileLoader("module", file).get_code("module"))


def command(archive: Path, role: str, *arguments: str) -> list[str]:
    """Returns the command that starts the pilot, a worker, or the process that keeps the summary."""
    return [BASH, str(_starter(archive)), role, *arguments]
