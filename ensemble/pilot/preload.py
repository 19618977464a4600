"""Loads the pilot or its worker before there is a session: `preload.py SEARCH_PATH... ROLE`. See `ensemble/standby.py`.

This is a program, which reads the installed code. Once the job's script has come to the pilot's command, it goes on
as if that had started it: in the script's environment and directory, with its log, and from the session's code.
"""

import contextlib
import gc
import marshal
import os
import signal
import struct
import sys
import zipimport
from importlib import import_module

_PACKAGES = ("ensemble", "launch_methods", "resource_configs")


def _pilot(libraries: list[str]) -> None:
    # A shell has its children in the background ignore these, and every task would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    from ensemble.pilot import own_worker

    own_worker.start_early([*sys.orig_argv[1:-1], "worker"])
    sys.modules["ssl"] = None  # type: ignore[assignment]
    with contextlib.suppress(Exception):  # It happens again when there is a log to tell it to.
        _load_the_pilot()
    command, _, variables = sys.stdin.buffer.read().partition(b"\0\0")
    if not variables:
        os._exit(0)
    _, starter, *arguments = os.fsdecode(command).split("\0")
    environment = dict(entry.split(b"=", 1) for entry in variables.split(b"\0") if b"=" in entry)
    session = os.path.dirname(starter)
    own_worker.tell(marshal.dumps((session, environment)))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    _go_on(session, environment, libraries, arguments)


def _load_the_pilot() -> None:
    """Imports the pilot, and also does now what each pilot would do before its first task."""
    for name in ("ensemble.pilot.main", "concurrent.futures.thread", "ctypes"):
        import_module(name)
    import msgspec

    from ensemble.journal.records import Record
    from ensemble.session.config import Config

    for kind in (Record, Config):
        msgspec.json.Decoder(kind)  # The classes keep what it finds out about their fields.


def _worker(libraries: list[str]) -> None:
    with contextlib.suppress(Exception):
        _load_the_worker()
    try:
        session, environment = marshal.load(sys.stdin.buffer)
    except EOFError:
        os._exit(0)
    os.setsid()  # Only now, so that a client which starts no job has one group to kill.
    _go_on(session, environment, libraries, ["worker", "-", "head"])


def _load_the_worker() -> None:
    """Imports the worker, and also does now what it would do before its hello."""
    for name in ("ensemble.worker.main", "ctypes"):
        import_module(name)
    from ensemble.worker import ports, probe

    probe.probe()  # For the expressions that it compiles.
    ports.look_ahead()


class _Files:
    """Gives `pkgutil` the files of a package."""

    def __init__(self, archive: str) -> None:
        self._archive = archive

    def get_data(self, path: str) -> bytes:
        return zipimport.zipimporter(self._archive).get_data(path)


def _go_on(session: str, environment: dict[bytes, bytes], libraries: list[str], arguments: list[str]) -> None:
    """Runs the session's archive. Nothing more is read from the installed code, which an upgrade may replace."""
    with open(f"{session}/pilot.log", "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(session)
    os.environb.clear()
    os.environb.update(environment)
    archive = f"{session}/ensemble.pyz"
    sys.path[:] = [archive, *libraries]
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _PACKAGES and hasattr(module, "__path__") and module.__spec__:
            module.__path__ = [f"{archive}/{name.replace('.', '/')}"]
            # By these two, `pkgutil` finds a package's files.
            module.__file__ = f"{module.__path__[0]}/__init__.py"
            module.__spec__.loader = _Files(archive)  # type: ignore[assignment]
    sys.argv = [archive, *arguments]
    exec(compile(_first_file(archive), f"{archive}/__main__.py", "exec"), {"__name__": "__main__"})


def _first_file(archive: str) -> bytes:
    """Returns `__main__.py`. An importer would first read the whole directory, which most jobs never need."""
    with open(archive, "rb") as stream:
        size, name_bytes = struct.unpack("<22xIH2x", stream.read(30))
        return stream.read(name_bytes + size)[name_bytes:]


if __name__ == "__main__":
    gc.disable()  # Imports make no garbage.
    _libraries = sys.path.copy()
    sys.path += sys.argv[1:-1]
    {"pilot": _pilot, "worker": _worker}[sys.argv[-1]](_libraries)
