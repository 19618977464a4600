"""Tells the user's own code from the libraries', and reads it without its comments and line numbers."""

import ast
import dis
import hashlib
import importlib.util
import sys
import sysconfig
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

_OUR_PACKAGES = ("ensemble", "launch_methods", "resource_configs")
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_FILLERS = ("NOP", "EXTENDED_ARG")


class Code(NamedTuple):
    """Holds what a code object does, with all that is nested in it."""

    digest: bytes
    globals: frozenset[str]
    names: frozenset[str]
    """All names of globals and of attributes."""
    imports: frozenset[tuple[str, tuple[str, ...]]]
    """The modules that it imports as it runs, each with the names that it takes. A relative one begins with dots."""


def is_own(namespace: Mapping[str, Any]) -> bool:
    """Returns whether the module with these globals is the user's: neither Python's, nor installed, nor Ensemble."""
    name, file = namespace.get("__name__"), namespace.get("__file__")
    return _is_own(name if isinstance(name, str) else "", file if isinstance(file, str) else "")


@cache
def _is_own(name: str, file: str) -> bool:
    package = name.partition(".")[0]
    if package == "__main__":
        return True
    if not file:  # It is built in, or was made by `exec`.
        return package not in sys.stdlib_module_names
    path = Path(file)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return not (package in _OUR_PACKAGES or is_installed or path.is_relative_to(sysconfig.get_path("stdlib")))


@lru_cache(maxsize=4096)
def read(code: CodeType) -> Code:
    """Returns what a code object does. Jumps go by instructions and constants by value, so no layout shows."""
    bytecode = dis.Bytecode(code)
    steps = [each for each in bytecode if each.opname not in _FILLERS]
    offsets = [step.offset for step in steps]
    nested = [read(each) for each in code.co_consts if isinstance(each, CodeType)]
    found = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    imports = set()
    parameters = code.co_argcount + code.co_kwonlyargcount
    text: list[object] = [code.co_varnames[:parameters], code.co_argcount, code.co_posonlyargcount]
    text.append([dis.COMPILER_FLAG_NAMES[flag] for flag in (0x04, 0x08, 0x20, 0x80) if code.co_flags & flag])
    for position, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, taken = (each.argval for each in steps[position - 2 : position])
            imports.add(("." * level + step.argval, taken or ()))
        if step.opname == "STORE_NAME" and step.argval in ("__firstlineno__", "__doc__"):
            text.pop()
        elif step.opcode in _JUMPS:
            text.append((step.opname, bisect_left(offsets, step.argval)))
        else:
            text.append((step.opname, _constant(step.argval)))
    for entry in getattr(bytecode, "exception_entries", ()):  # From Python 3.11.
        text.append([bisect_left(offsets, offset) for offset in (entry.start, entry.end, entry.target)])
    return Code(
        hashlib.sha256(repr(text).encode()).digest(),
        frozenset(found).union(*(each.globals for each in nested)),
        frozenset(code.co_names).union(*(each.names for each in nested)),
        frozenset(imports).union(*(each.imports for each in nested)),
    )


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return read(value).digest
    if isinstance(value, frozenset):
        return "set", sorted(repr(_constant(each)) for each in value)
    if isinstance(value, tuple):
        return [*map(_constant, value)]
    return ("int", hex(value)) if type(value) is int else value  # `repr` refuses a very long number.


def imported_sources(name: str, taken: tuple[str, ...], package: str) -> list[str]:
    """Returns the syntax of the user's own modules that an import would run. It imports nothing."""
    sources: dict[str, str] = {}
    wanted = [(name, taken, package)]
    for each in wanted:  # It grows as it is read.
        for spec in _modules(*each):
            if spec.name not in sources and spec.origin and (tree := _syntax(spec.origin)):
                sources[spec.name] = ast.dump(tree)
                for node in ast.walk(tree):
                    if isinstance(node, ast.Import):
                        wanted += ((alias.name, (), "") for alias in node.names)
                    elif isinstance(node, ast.ImportFrom):
                        names = tuple(alias.name for alias in node.names)
                        wanted.append(("." * node.level + (node.module or ""), names, spec.parent or ""))
    return sorted(sources.values())


def _modules(name: str, taken: tuple[str, ...], package: str) -> Iterator[ModuleSpec]:
    """Yields the user's own packages on the way to a module, the module, and those that are `taken` from it."""
    try:
        parts = importlib.util.resolve_name(name, package).split(".")
        spec = importlib.util.find_spec(parts[0])
    except (ImportError, ValueError):
        return
    if spec is None or (spec.origin and not _is_own(spec.name, spec.origin if spec.has_location else "")):
        return
    yield spec
    for part in parts[1:]:
        if (spec := _member(spec, part)) is None:
            return
        yield spec
    yield from filter(None, (_member(spec, part) for part in taken))


def _member(package: ModuleSpec, name: str) -> ModuleSpec | None:
    # By its last name, since the finder looks for the package of a dotted one among those that are imported.
    if spec := PathFinder.find_spec(name, list(package.submodule_search_locations or ())):
        spec.name = f"{package.name}.{name}"
    return spec


def _syntax(file: str) -> ast.AST | None:
    try:
        return ast.parse(Path(file).read_bytes()) if file.endswith(".py") else None
    except (OSError, SyntaxError, ValueError):
        return None
