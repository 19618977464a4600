"""Runs a script as `python` would, with `radical.entk` answered by Ensemble."""

import builtins
import os
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import NoReturn

from ensemble.entk import install
from ensemble.exceptions import EXIT_BAD_INPUT, EXIT_INTERRUPTED

_USAGE = """\
usage: python -m ensemble.entk SCRIPT [ARGUMENTS]
       python -m ensemble.entk -m MODULE [ARGUMENTS]

Runs a program that imports radical.entk on Ensemble, unchanged."""


def main(words: list[str]) -> None:
    if words[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    is_module = words[:1] == ["-m"]
    argv = words[1:] if is_module else words
    if not argv or argv[0].startswith("-"):
        _refuse(f"name a script. Python's own options go before `-m ensemble.entk`.\n{_USAGE}")
    sys.argv = argv
    # Not runpy, which takes `__main__` away again while the script's threads and exit handlers still need it.
    program = ModuleType("__main__")
    vars(program).update(__builtins__=builtins)
    if "__cached__" in globals():  # Before Python 3.15.
        vars(program).update(__cached__=None)
    if "__annotations__" in globals():  # Before Python 3.14.
        program.__annotations__ = {}
    try:
        code = _module(sys.argv[0], program) if is_module else _script(sys.argv[0], program)
        sys.modules["__main__"] = program
        exec(code, vars(program))
    except SystemExit:
        raise
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(EXIT_INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1)


def _script(name: str, program: ModuleType) -> CodeType:
    """Prepares `sys.path` and the `program` module as `python SCRIPT` would, and returns the script's code."""
    path = os.path.join(os.getcwd(), name)
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        _refuse(f"cannot read {name}: {error.strerror}. Give the path of a Python script.")
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        # `-m` has put the working directory first, and that may be where Ensemble itself was found.
        if sys.path[0] == str(Path(__file__).parents[2]):
            sys.path.append(sys.path[0])
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    install()
    vars(program).update(__file__=path, __loader__=SourceFileLoader("__main__", path))
    return compile(source, path, "exec", dont_inherit=True)


def _module(name: str, program: ModuleType) -> CodeType:
    """Prepares `sys.argv` and the `program` module as `python -m MODULE` would, and returns the module's code."""
    install()
    try:
        if (spec := find_spec(name)) and spec.submodule_search_locations is not None:
            spec = find_spec(name := f"{name}.__main__")
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # One of the package's own imports.
        spec = None
    if spec is None or not isinstance(spec.loader, SourceFileLoader) or not spec.origin:
        _refuse(f"there is no module {name} to run. Install it, or start in the directory that holds it.")
    sys.argv[0] = spec.origin
    vars(program).update(__file__=spec.origin, __spec__=spec, __loader__=spec.loader, __package__=spec.parent)
    return compile(spec.loader.get_data(spec.origin), spec.origin, "exec", dont_inherit=True)


def _refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(EXIT_BAD_INPUT)


if __name__ == "__main__":
    main(sys.argv[1:])
