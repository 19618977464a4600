"""Makes one call, and packs what came of it."""

import contextlib
import io
import json
import os
import resource
import sys
import traceback
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from . import packing
from .arguments import unpack as unpack_arguments
from .log_settings import CallLogging
from .script_module import ScriptModule
from .store import Store

RETURNED, RAISED = "=", "!"
"""The first character of an outcome. After `RAISED` come the packed traceback, a blank, and the exception."""
_CACHED_BYTES = 2**20


class Outcome(NamedTuple):
    packed: str
    problem: str = ""
    """If the call has failed, the last two fields of the report's line: what to say of it, and its topic."""


class Caller:
    """Loads and makes calls in this process, with the import path and the directory that each asks for."""

    def __init__(self, session: str, shared: str) -> None:
        self._store = Store(f"{session}/functions/objects")
        self._own_path = sys.path[1:]
        self._carried = sys.path[0]
        self._context = self._directory = ""
        self._script = ScriptModule(self._store, self._carried)
        self._logging = CallLogging()
        self._shared = shared
        # Python runs unbuffered, for the sake of C's stdio. Its own lines are to stay whole.
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(line_buffering=True, write_through=False)
        # Every mapped argument that a function keeps holds a descriptor.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
        self._streams: dict[str, bytes] = {}
        self._plain: tuple[str, Any] = "", None
        """The last function that `_is_plain`, packed and as it was before any call."""

    def call(self, context: str, function: str, arguments: str, directory: str) -> Outcome:
        """Makes a call, and returns its packed result or exception.

        `directory` is the task's sandbox, for a call that does not run where its script does.
        """
        doing = "the call could not be loaded:"
        try:
            self._enter(context, directory)
            callee = self._load(function)
            args, kwargs = unpack_arguments(arguments, self._store)
            self._script.call = callee, args, kwargs, function, arguments
            doing = "the function raised"
            value = callee(*args, **kwargs)
            doing = "the function's result could not be sent back:"
            small = packing.is_small(value)
            return Outcome(RETURNED + (packing.pack_small if small else packing.pack)(value, self._store))
        except BaseException as error:
            return self._failure(doing, error)
        finally:
            self._script.call, self._script.found = None, {}

    def _enter(self, context: str, sandbox: str) -> None:
        if context != self._context:
            settings = _settings(self._store, context)
            if (own := "{}.{}".format(*sys.version_info)) != settings["version"]:
                raise RuntimeError(
                    f"it was made by Python {settings['version']}, whose bytecode {sys.executable} "
                    f"(Python {own}) cannot run. Use an environment with Python {settings['version']}"
                )
            # The cloudpickle that wrote the function has to read it, whichever the environment has.
            sys.path[:] = dict.fromkeys([self._carried, *settings["path"], *self._own_path])
            self._logging.apply(settings.get("logging"))
            self._context, self._directory = context, settings["directory"]
        if sandbox:
            os.makedirs(sandbox, exist_ok=True)
            os.chdir(sandbox)
            return
        try:
            os.chdir(self._directory)
        except OSError:  # There is none, or the site mounts no home directories on its compute nodes.
            os.chdir(self._shared)

    def _load(self, function: str) -> Any:
        """Returns the function. It is made anew for each call, since a closure or a partial holds arguments too."""
        if function == self._plain[0]:
            return _copy(self._plain[1])
        names, pieces = packing.halves(function, self._store)
        if (stream := self._streams.get(pieces)) is None:
            stream = packing.stream_of(pieces, self._store)
            if len(self._streams) > 64:
                self._streams.clear()
            if len(stream) < _CACHED_BYTES:
                self._streams[pieces] = stream
        callee = packing.load(stream, names, self._store, mapped=True)
        if _is_plain(callee):
            self._plain = function, _copy(callee)
        return callee

    def _failure(self, doing: str, error: BaseException) -> Outcome:
        frames = error.__traceback__ and error.__traceback__.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames))
        _flush_output()
        with contextlib.suppress(OSError):
            os.write(2, trace.encode(errors="backslashreplace"))
        try:
            words = " ".join(str(error).strip().partition("\n")[0][:250].split())
        except Exception:
            words = ""
        topic = f"{doing} {type(error).__name__}"
        problem = f"{topic}: {words}".rstrip(": ") + f"\t{topic}"
        try:
            text = packing.pack(trace, self._store)
        except OSError:
            text = packing.pack_small(trace[-400:], self._store)
        try:
            return Outcome(f"{RAISED}{text} {packing.pack(error, self._store)}", problem)
        except Exception:
            return Outcome(f"{RAISED}{text} ", problem)


def _is_plain(callee: object) -> bool:
    """Returns whether a function holds nothing that a call could change, so that a copy is as good as a new
    load.
    """
    if type(callee) is not FunctionType or callee.__closure__ or callee.__kwdefaults__:
        return False
    module = sys.modules.get(callee.__globals__.get("__name__", ""))
    if callee.__globals__ is getattr(module, "__dict__", None):
        return False  # It was imported, and its module's variables are to last.
    held = [value for name, value in callee.__globals__.items() if name != "__builtins__"]
    return all(packing.is_small(each) or _is_imported(each) for each in (*held, *(callee.__defaults__ or ())))


def _is_imported(value: object) -> bool:
    return type(value) is ModuleType and sys.modules.get(value.__name__) is value


def _copy(function: FunctionType) -> FunctionType:
    twin = FunctionType(
        function.__code__, dict(function.__globals__), function.__name__, function.__defaults__
    )
    twin.__qualname__ = function.__qualname__
    return twin


def _flush_output() -> None:
    with contextlib.suppress(Exception):  # The function may have closed or replaced them.
        sys.stdout.flush()
        sys.stderr.flush()


@lru_cache(maxsize=16)
def _settings(store: Store, name: str) -> Any:
    return json.loads(store.read(name))
