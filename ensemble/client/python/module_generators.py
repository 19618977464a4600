"""Finds the generators that a function reaches in modules which make them from a fixed seed.

A module is not sent with a call: each process imports it. So each makes such a generator again, and draws the
same numbers. Only plain cases are recognised, since a generator without a fixed seed is as it should be.
"""

import ast
import dis
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

# Any other function, such as one that reads the environment, may give each process another seed.
_MAKER = re.compile(
    r"default_rng|Random|RandomState|Generator|SeedSequence|PCG64(DXSM)?|MT19937|Philox|SFC64"
)
_ATTRIBUTE_STEPS = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_RESEEDING = frozenset({"seed", "manual_seed", "setstate", "set_state", "state"})


class ModuleGlobal(NamedTuple):
    """Names a global variable of a module."""

    module: str
    name: str

    def value(self) -> object:
        return getattr(sys.modules.get(self.module), "__dict__", {}).get(self.name)


def seeded_globals(code: CodeType, module: str, is_own: Callable[[str], bool]) -> list[ModuleGlobal]:
    """Returns the globals with a fixed seed that the code uses, itself or through the functions that it names.

    Only modules that `is_own` accepts are followed. Nothing is returned if any of that code may set a seed.
    """
    found: list[ModuleGlobal] = []
    assigned: set[ModuleGlobal] = set()
    pending, seen = [(code, module)], set()
    while pending:
        code, module = entry = pending.pop()
        if entry in seen or not is_own(module):
            continue
        seen.add(entry)
        if not _RESEEDING.isdisjoint(code.co_names):
            return []
        pending += ((inner, module) for inner in code.co_consts if isinstance(inner, CodeType))
        for used, is_assigned in _globals_in(code, module, is_own):
            value = used.value()
            if is_assigned:
                assigned.add(used)
            elif type(value) is FunctionType:
                pending.append((value.__code__, value.__globals__.get("__name__", "")))
            elif used.module != "__main__" and used.name in _made_from_constants(used.module):
                found.append(used)
    return [each for each in found if each not in assigned]


def _globals_in(
    code: CodeType, module: str, is_own: Callable[[str], bool]
) -> Iterator[tuple[ModuleGlobal, bool]]:
    """Yields each global that the code names, as `name` or `module.name`, and whether it assigns to it there."""
    value: object = None
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            used = ModuleGlobal(module, step.argval)
        elif step.opname in _ATTRIBUTE_STEPS and type(value) is ModuleType and is_own(value.__name__):
            used = ModuleGlobal(value.__name__, step.argval)
        else:
            value = None
            continue
        value = used.value()
        yield used, step.opname.startswith("STORE")


@lru_cache(maxsize=256)
def _made_from_constants(module: str) -> frozenset[str]:
    """Returns the names that the module sets as in `rng = make(42)`, `make(SEED)` or `make(bits(42))`."""
    try:
        statements = ast.parse(inspect.getsource(sys.modules[module])).body
    except (KeyError, OSError, TypeError, SyntaxError, ValueError):
        return frozenset()
    fixed: set[str] = set()

    def is_fixed(value: ast.expr | None) -> bool:
        match value:
            case ast.Constant():
                return value.value is not None
            case ast.Name():
                return value.id in fixed
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if _MAKER.fullmatch(name):
                arguments = [*value.args, *(keyword.value for keyword in value.keywords)]
                return bool(arguments) and all(map(is_fixed, arguments))
        return False

    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            names = {each.id for each in targets if isinstance(each, ast.Name)}
            fixed = fixed | names if is_fixed(statement.value) else fixed - names
        elif not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            # It may undo what is known, as `rng.seed()` or an assignment in a branch does.
            fixed -= {each.id for each in ast.walk(statement) if isinstance(each, ast.Name)}
    return frozenset(fixed)
