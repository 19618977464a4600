"""Handles the random generators in a call. A copy of one gives every call the same numbers.

So a library's default generator travels by name, and each process draws from its own. Any other generator is the
script's, whose state may be meant: it is copied, with a warning if one goes to several calls. The same
warning is given for NumPy's `SeedSequence`, and for a generator that a module beside the script seeds.
"""

import os
import pkgutil
import random
import re
import sys
import threading
from collections import Counter
from functools import cache, lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ensemble.client.python.module_generators import ModuleGlobal, seeded_globals
from ensemble.model.task import PythonCall
from ensemble.terminal import say

# Known by name, since no library is imported for this, and their generators have no common base.
_CLASS = re.compile(
    r".*(\.Random|RandomState|BitGenerator|RandomGenerator|RandomNumberGenerator|RNG|Rng)"
    r"|(torch|torch\._C|.*random.*)\.Generator"
)
# More than a `map` packs before it sends any of it.
_MOST_REMEMBERED = 1024
_REMEDY = (
    "Give each call a seed, and make the generator in the function: `random.Random(seed)` or "
    "`numpy.random.default_rng(seed)`; or pass each call its own, from `rng.spawn(n)`."
)


class Generators:
    """Watches the generators that go into one session's calls."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._copies: dict[str, list[object]] = {}
        """The generators that a packed function or packed arguments hold."""
        self._receivers: dict[int, tuple[object, str]] = {}
        """By its `id`: a generator, which this keeps alive, and the first call that got it."""
        self._has_warned = False

    def packed(self, text: str, copies: list[object]) -> None:
        """Notes the generators that have been copied into the packed value `text`."""
        copies = _without_harmless_seeds(copies)
        with self._lock:
            _remember(self._copies, text, copies)

    @property
    def may_warn(self) -> bool:
        """Returns whether `sent` has anything to look for."""
        return bool(self._copies) and not self._has_warned

    def sent(self, call: PythonCall, receiver: str, label: str, ranks: int) -> None:
        """Warns if a generator in this call goes to several ranks, or has gone to another call.

        `receiver` is the uid of the call's task, which may be packed more than once.
        """
        if not self.may_warn:
            return
        with self._lock:
            for generator in (*self._copies.get(call.function, ()), *self._copies.get(call.arguments, ())):
                if id(generator) not in self._receivers:
                    _remember(self._receivers, id(generator), (generator, receiver))
                if ranks > 1:
                    self._warn(generator, f"each rank of {label}")
                elif self._receivers[id(generator)][1] != receiver:
                    self._warn(generator, f"several calls, such as one of {label}")

    def shared(self, text: str) -> None:
        """Warns if a shared value holds a generator, since a value is shared so that many calls can have it."""
        with self._lock:
            for generator in self._copies.get(text, ()):
                self._warn(generator, "each call that gets the shared value")

    def _warn(self, generator: object, receivers: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            if isinstance(generator, ModuleGlobal):
                problem = (
                    f"The random generator {generator.module}.{generator.name} is used by {receivers}. Each process "
                    f"imports {generator.module} and seeds it alike, so the processes all draw the same numbers."
                )
            else:
                problem = (
                    f"A random generator of the script (a {type(generator).__name__}) is copied to "
                    f"{receivers}. The copies all draw the same numbers."
                )
            say(f"warning: {problem} {_REMEDY}")


def reduce(value: object, copies: list[object]) -> Any:
    """Pickles a library's default generator by name, as a pickler's `reducer_override`.

    A generator that is left to be copied is added to `copies`, and so is one that each process makes again.
    """
    if type(value) is FunctionType:
        copies += _in_own_modules(value.__code__, value.__globals__.get("__name__", ""))
    elif _is_seed_sequence(value):
        copies.append(value)
    if not _is_generator(value):
        return NotImplemented
    if type(value) is random.SystemRandom:
        return random.SystemRandom, ()  # It has no state, and refuses to be pickled.
    name = _defaults(len(sys.modules)).get(id(value))
    if name and getattr(sys.modules.get(name[0]), name[1], None) is value:
        return pkgutil.resolve_name, (":".join(name),)
    copies.append(value)
    return NotImplemented


def _is_seed_sequence(value: object) -> bool:
    kind = getattr(sys.modules.get("numpy.random"), "SeedSequence", None)
    return kind is not None and issubclass(type(value), kind)


def _without_harmless_seeds(copies: list[Any]) -> list[object]:
    """Leaves out the seed sequences that are part of a generator, or travel with others from the same `spawn`.

    Calls pick their own from the latter, as in `default_rng(children[i])`.
    """
    seeds = [each for each in copies if _is_seed_sequence(each)]
    if not seeds:
        return copies
    harmless = {id(getattr(each, "_seed_seq", None)) for each in copies}
    parents = {id(each): (str(each.entropy), each.spawn_key[:-1]) for each in seeds if each.spawn_key}
    children = Counter(parents.values())
    harmless.update(seed for seed, parent in parents.items() if children[parent] > 1)
    return [each for each in copies if id(each) not in harmless]


@lru_cache(maxsize=4096)
def _in_own_modules(code: CodeType, module: str) -> tuple[ModuleGlobal, ...]:
    """Returns the generators with a fixed seed that a function uses in the modules beside the script."""
    found = seeded_globals(code, module, lambda name: name in sys.modules and not _is_library(name))
    return tuple(_one_object(each) for each in found if _is_generator(each.value()))


@cache
def _one_object(variable: ModuleGlobal) -> ModuleGlobal:
    """Returns the same object for equal names, since `Generators` tells generators apart by their `id`."""
    return variable


def _is_generator(value: object) -> bool:
    try:
        return _is_generator_class(type(value))  # type: ignore[arg-type]
    except (TypeError, AttributeError):  # A class may have no hash, or no module.
        return False


@lru_cache(maxsize=4096)
def _is_generator_class(kind: type) -> bool:
    return any(_CLASS.fullmatch(f"{base.__module__}.{base.__name__}") for base in kind.__mro__)


@lru_cache(maxsize=1)
def _defaults(module_count: int) -> dict[int, tuple[str, str]]:
    """Returns the module and the name of each generator that a library holds, by its `id`. An import outdates this."""
    found: dict[int, tuple[str, str]] = {}
    for module_name, module in list(sys.modules.items()):
        # Not `vars`, which would make a lazy module load.
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        for name, value in list(names.items()):
            if _is_generator(value) and _is_library(module_name):
                # Others may have imported it, but the package that defines it is the quickest to load.
                is_home = _package(module_name) == _package(type(value).__module__)
                if is_home or id(value) not in found:
                    found[id(value)] = module_name, name
    return found


def _is_library(module_name: str) -> bool:
    """Returns whether a call can import the module, and it is not one of those beside the script."""
    import cloudpickle

    package = _package(module_name)
    spec = getattr(sys.modules.get(package), "__spec__", None)
    by_value = map(_package, cloudpickle.list_registry_pickle_by_value())
    if spec is None or package in ("__main__", "__mp_main__", *by_value):
        return False
    path = next(iter(spec.submodule_search_locations or ()), spec.origin or "")
    return os.path.realpath(os.path.dirname(path) or "/") not in map(os.path.realpath, (sys.path[0], "."))


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _remember(table: dict[Any, Any], key: object, value: object) -> None:
    if len(table) >= _MOST_REMEMBERED:
        del table[next(iter(table))]
    table[key] = value
