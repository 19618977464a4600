"""Makes one call, and packs what came of it."""

import json
import os
import sys
import traceback
from functools import lru_cache
from typing import Any, NamedTuple

from . import packing
from .store import Store

RETURNED, RAISED = "=", "!"
"""The first character of an outcome. After `RAISED` come the packed traceback, a blank, and the exception."""
_CACHED_BYTES = 2**20


class Outcome(NamedTuple):
    packed: str
    problem: str = ""
    """One line, if the call has failed."""


class Caller:
    def __init__(self, session: str) -> None:
        self._store = Store(f"{session}/functions/objects")
        self._own_path = sys.path[1:]
        self._carried = sys.path[0]
        self._context = ""
        self._directory = ""
        self._streams: dict[str, bytes] = {}

    def call(self, context: str, function: str, arguments: str, directory: str) -> Outcome:
        """`directory` is the task's sandbox, for a call that does not run where its script does."""
        doing = "the call could not be loaded:"
        try:
            self._enter(context, directory)
            callee = self._load(function)
            args, kwargs = packing.unpack(arguments, self._store, mapped=True)
            doing = "the function raised"
            value = callee(*args, **kwargs)
            doing = "the function's result could not be sent back:"
            small = packing.is_small(value)
            return Outcome(RETURNED + (packing.pack_small if small else packing.pack)(value, self._store))
        except BaseException as error:
            return self._failure(doing, error)

    def _enter(self, context: str, sandbox: str) -> None:
        settings = _settings(self._store, context)
        if context != self._context:
            if (own := "{}.{}".format(*sys.version_info)) != settings["version"]:
                raise RuntimeError(
                    f"it was made by Python {settings['version']}, whose bytecode {sys.executable} "
                    f"(Python {own}) cannot run. Use an environment with Python {settings['version']}"
                )
            # The cloudpickle that wrote the function has to read it, whichever the environment has.
            sys.path[:] = dict.fromkeys([self._carried, *settings["path"], *self._own_path])
            self._context = context
        if settings["directory"] and not sandbox:
            try:
                os.chdir(settings["directory"])
            except OSError:  # Some sites mount no home directories on their compute nodes.
                os.chdir(os.environ["ENSEMBLE_SHARED"])
        elif sandbox:
            os.chdir(sandbox)

    def _load(self, function: str) -> Any:
        """Anew for each call, since a closure or a partial holds arguments too."""
        names, _, pieces = function.partition(";")
        if (stream := self._streams.get(pieces)) is None:
            stream = packing.stream_of(pieces, self._store)
            if len(self._streams) > 64:
                self._streams.clear()
            if len(stream) < _CACHED_BYTES:
                self._streams[pieces] = stream
        return packing.load(stream, names, self._store, mapped=True)

    def _failure(self, doing: str, error: BaseException) -> Outcome:
        frames = error.__traceback__ and error.__traceback__.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames))
        os.write(2, trace.encode(errors="backslashreplace"))
        try:
            words = str(error).strip().partition("\n")[0][:300]
        except Exception:
            words = ""
        problem = f"{doing} {type(error).__name__}: {words}".rstrip(": ")
        try:
            text = packing.pack(trace, self._store)
        except OSError:
            text = packing.pack_small(trace[-400:], self._store)
        try:
            return Outcome(f"{RAISED}{text} {packing.pack(error, self._store)}", problem)
        except Exception:
            return Outcome(f"{RAISED}{text} ", problem)


@lru_cache(maxsize=16)
def _settings(store: Store, name: str) -> Any:
    return json.loads(store.read(name))
