"""A copy of the pilot's and the workers' code in the session, so that an upgrade cannot reach a queued job."""

import contextlib
import importlib.util
import io
import marshal
import os
import struct
import sys
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path

import ensemble
import launch_methods
import resource_configs
from ensemble.session.directory import write_whole

_CLIENT_ONLY = {
    f"ensemble/{part}"
    for part in ("cli", "client", "entk", "functions", "mirrors", "tools", "views", "workflow")
}
_MAIN = """\
import gc
import os
import sys

gc.disable()  # Imports make no garbage.
if sys.argv[1] == "worker":
    from ensemble.worker.main import main
else:
    from ensemble.pilot import own_worker

    own_worker.start_early()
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
    import zipfile  # The pilot needs only `command`.

    with zipfile.ZipFile(data := io.BytesIO(), "w", strict_timestamps=False) as output:
        # The client's search path is where the pilot finds msgspec and psutil.
        output.writestr("__main__.py", _MAIN.format(path=[str(Path(entry).absolute()) for entry in sys.path]))
        for package in (ensemble, launch_methods, resource_configs):
            for name, file in _sources(package.__name__, Path(package.__path__[0])):
                output.writestr(name, file.read_bytes())
                output.writestr(f"{name}c", _bytecode(file))
    write_whole(archive, data.getvalue())


def _sources(package: str, directory: Path) -> Iterator[tuple[str, Path]]:
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        name = f"{package}/{entry.name}"
        if name.endswith(".py"):
            yield name, directory / entry.name
        elif entry.is_dir() and entry.name != "__pycache__" and name not in _CLIENT_ONLY:
            yield from _sources(name, directory / entry.name)


def _bytecode(file: Path) -> bytes:
    """Nothing is cached for an archive, so every worker would compile it again. Another Python ignores this."""
    unchecked = importlib.util.MAGIC_NUMBER + struct.pack("<IQ", 1, 0)
    status = file.stat()
    current = importlib.util.MAGIC_NUMBER + struct.pack("<III", 0, int(status.st_mtime), status.st_size)
    with contextlib.suppress(OSError):
        cached = Path(importlib.util.cache_from_source(str(file), optimization="")).read_bytes()
        if cached.startswith(current):
            return unchecked + cached[len(current) :]
    # This writes the cache for the next time, where it can.
    return unchecked + marshal.dumps(SourceFileLoader(file.stem, str(file)).get_code(file.stem))


def command(archive: Path, role: str, *arguments: str) -> list[str]:
    """Isolated, since a `module load` may set PYTHONHOME or PYTHONPATH for another Python."""
    return [sys.executable, "-I", "-S", str(archive), role, *arguments]
