"""Makes digests of functions and arguments, by which an incremental run knows that a call is the same.

A pickle cannot serve: it has line numbers and file names, its sets are in the order of the hash seed, and it has
only the name of a function that can be imported.
"""

import copyreg
import hashlib
import marshal
import pickle
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

from ensemble.client.python import generators, own_code
from ensemble.functions.packing import is_small
from ensemble.workflow import identity
from ensemble.workflow.pipeline import Pipeline, Stage
from ensemble.workflow.task import Task

_NUMBERS = frozenset({type(None), bool, int, float, complex, bytes})
_MARSHAL_FORMAT = 2
"""The last one that does not show which equal objects are the same object."""
_MOST_REMEMBERED = 1024
_SPECIAL_DATA = ("__pydantic_fields__", "__struct_defaults__")
_ROUTINES = (FunctionType, staticmethod, classmethod, property)


class Digest(NamedTuple):
    text: str
    uid_words: frozenset[str] = frozenset()
    """The words among its texts that have a uid in them."""


class _Use(NamedTuple):
    """Stands for a global, a class or an import that some code needs. These may need each other in circles."""

    key: Hashable
    describe: Callable[["_Reading"], bytes]
    is_fixed: bool = False
    """Whether each process imports it anew, so that no later change by the script counts."""


class Digests:
    """Makes the digests of one script's calls."""

    def __init__(self) -> None:
        self._by_pickle: dict[str, Digest] = {}
        self._fixed: dict[Hashable, tuple[bytes, _Reading]] = {}

    def of(self, value: object, packed: str, sender: Task) -> Digest:
        """Returns the digest of a value that has just been `packed`. Values with the same pickle are read once."""
        if (digest := self._by_pickle.get(packed)) is None:
            try:
                digest = self._read(value, sender)
            except RecursionError:  # The pickle errs on the side of a rerun.
                digest = Digest(_hash(packed.encode()).hex())
            if len(self._by_pickle) >= _MOST_REMEMBERED:
                self._by_pickle.clear()
            self._by_pickle[packed] = digest
        return digest

    def of_arguments(self, packed: str, task: Task) -> Digest:
        """Does as `of` for a task's arguments. Most are a few numbers and names, which need no walk."""
        values = (*task.args, *task.kwargs.values())
        if not all(map(is_small, values)):
            return self.of((tuple(task.args), dict(task.kwargs)), packed, task)
        named = sorted((str(name), each) for name, each in task.kwargs.items())
        plain = marshal.dumps((tuple(task.args), named), _MARSHAL_FORMAT)
        words = [word for each in values if type(each) is str for word in identity.words_with_uids(each)]
        return Digest(hashlib.sha256(plain).hexdigest()[:24], frozenset(words))

    def _read(self, value: object, sender: Task) -> Digest:
        first = _Reading(sender)
        own, readings = first.of(value), [first]
        used: dict[Hashable, bytes] = {}
        for reading in readings:  # It grows as it is read.
            for use in reading.uses:
                if use.key not in used:
                    if (found := self._fixed.get(use.key)) is None:
                        found = use.describe(further := _Reading(sender)), further
                        if use.is_fixed:
                            self._fixed[use.key] = found
                    used[use.key] = found[0]
                    readings.append(found[1])
        words = frozenset(word for reading in readings for word in reading.uid_words)
        if any(each.has_sender for each in readings) and any(each.reads_uid for each in readings):
            words |= {sender.uid}
        return Digest(_hash(own, *sorted(set(used.values()))).hex(), words)


def _hash(*parts: bytes | memoryview) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(b"%d:" % len(part))
        digest.update(part)
    return digest.digest()[:12]


def _is_imported(namespace: Mapping[str, Any]) -> bool:
    name = namespace.get("__name__", "__main__")
    return name != "__main__" and getattr(sys.modules.get(name), "__dict__", None) is namespace


class _Reading:
    """Reads one value, and lists the `uses` that have to be read with it."""

    def __init__(self, sender: Task) -> None:
        self.uses: list[_Use] = []
        self.uid_words: list[str] = []
        self.has_sender = self.reads_uid = False
        self._sender, self._depth = sender, 0
        self._seen: dict[int, tuple[object, bytes]] = {}
        """By `id`, with the object, which keeps that from being used again."""

    def of(self, value: Any) -> bytes:
        if type(value) is str:
            self.uid_words += identity.words_with_uids(value)
        if type(value) is str or type(value) in _NUMBERS:
            plain = marshal.dumps(value, _MARSHAL_FORMAT)
            return plain if len(plain) < 64 else _hash(plain)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"circle %d" % self._depth
            self._depth += 1
            self._seen[id(value)] = value, _hash(*self._parts(value))
            self._depth -= 1
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Iterable[bytes | memoryview]:
        kind = type(value)
        if kind is tuple or kind is list:
            if _NUMBERS.issuperset(map(type, value)):
                return [marshal.dumps(value, _MARSHAL_FORMAT)]
            return kind.__name__.encode(), *map(self.of, value)
        if kind is dict or kind is MappingProxyType:  # One that is made from a set has the order of that.
            return b"dict", *sorted(self.of(key) + self.of(each) for key, each in list(value.items()))
        if issubclass(kind, set | frozenset):
            return self.of(kind), *sorted(map(self.of, value))
        if kind is bytearray:
            return b"buffer", memoryview(value)
        if kind is pickle.PickleBuffer:
            return b"buffer", value.raw()
        if kind is CodeType:
            return [own_code.read(value).digest]
        if kind is FunctionType:
            return self._function(value)
        if kind is MethodType:
            return self.of(value.__func__), self.of(value.__self__)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType):
            return self._module(value, None)
        if issubclass(kind, Task | Stage | Pipeline):
            return self.of(kind), self.of(self._shown_by(value))
        if issubclass(kind, staticmethod | classmethod):
            return self.of(kind), self.of(value.__func__)
        if issubclass(kind, property):
            return self.of(kind), self.of((value.fget, value.fset, value.fdel))
        if kind is cached_property:
            return [self.of(value.func)]
        return self.of(kind), self.of(_state(value))

    def _function(self, function: FunctionType) -> Iterator[bytes]:
        namespace, is_own = function.__globals__, own_code.is_own(function.__globals__)
        if not is_own:
            yield f"{function.__module__}:{function.__code__.co_name}".encode()
            yield self.of(vars(function).get("__wrapped__"))
            # A library's decorator may have the user's function and settings in a closure.
            if not _has_own_closure(function):
                return
        code = own_code.read(function.__code__)
        for cell in function.__closure__ or ():
            try:
                yield self._named(cell.cell_contents, code)
            except ValueError:  # It has no value yet.
                yield b""
        if is_own:
            self.reads_uid |= "uid" in code.names
            yield code.digest
            yield self.of((function.__defaults__, function.__kwdefaults__, vars(function)))
            self._use_globals(namespace, code.globals, code)
            package = namespace.get("__package__") or ""
            for name, taken in code.imports:
                describe = partial(_imported, name, taken, package)
                self.uses.append(_Use((name, taken, package), describe, is_fixed=True))

    def _use_globals(
        self, namespace: dict[str, Any], names: Iterable[str], code: own_code.Code | None
    ) -> None:
        def describe(name: str, reading: _Reading) -> bytes:
            return _hash(name.encode(), code.digest if code else b"", reading._named(namespace[name], code))

        is_fixed = _is_imported(namespace)
        for name in names:
            if name in namespace and not _is_special(name):
                key = id(namespace), name, code and code.digest
                self.uses.append(_Use(key, partial(describe, name), is_fixed))

    def _named(self, value: object, code: own_code.Code | None) -> bytes:
        """Reads a value that `code` has a name for. Of a module, only what that code names counts."""
        return _hash(*self._module(value, code)) if isinstance(value, ModuleType) else self.of(value)

    def _module(self, module: ModuleType, code: own_code.Code | None) -> list[bytes]:
        namespace = object.__getattribute__(module, "__dict__")  # `vars` would make a lazy module load.
        if own_code.is_own(namespace):
            self._use_globals(namespace, code.names if code else list(namespace), code)
        return [b"module", str(namespace.get("__name__")).encode()]

    def _class(self, kind: type) -> list[bytes]:
        namespace = getattr(sys.modules.get(kind.__module__), "__dict__", {"__name__": kind.__module__})
        # `make_dataclass` and its like leave their own module's name on what they make.
        is_made = namespace.get(kind.__name__) is not kind and "__dataclass_fields__" in vars(kind)
        if not (is_made or own_code.is_own(namespace)):
            return [f"{kind.__module__.partition('.')[0]}:{kind.__qualname__}".encode()]

        def describe(reading: _Reading) -> bytes:
            members = {
                name: each
                for name, each in vars(kind).items()
                if name in _SPECIAL_DATA
                or isinstance(each, _ROUTINES)
                or not (_is_special(name) or name.startswith("_abc_"))
            }
            return reading.of((kind.__qualname__, kind.__bases__, type(kind), members))

        is_fixed = _is_imported(namespace) and namespace.get(kind.__qualname__) is kind
        self.uses.append(_Use(id(kind), describe, is_fixed))
        return [b"class", kind.__qualname__.encode()]

    def _shown_by(self, part: Task | Stage | Pipeline) -> object:
        """Returns what a call can learn from one of the script's objects, without its uids and its history."""
        own = {key: each for key, each in vars(part).items() if not key.startswith(("_", "parent_"))}
        if not isinstance(part, Task):
            return part.name, own, frozenset(part.tasks) if isinstance(part, Stage) else part.stages
        own = {key: each for key, each in own.items() if key in ("name", "metadata") or key not in part}
        if part is self._sender:
            self.has_sender = True
            return own
        result = vars(part).get("_ens_result", lambda: None)()
        return (
            own,
            part.args,
            part.kwargs,
            part.state,
            part.path,
            result,
            vars(part).get("_ens_result_values"),
        )


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _has_own_closure(function: FunctionType) -> bool:
    """Returns whether a library's function has been made for the user, and is not one that the library offers."""
    home = sys.modules.get(function.__module__)
    is_offered = getattr(home, "__dict__", {}).get(function.__name__) is function
    return bool(function.__closure__) and not (is_offered and not own_code.is_own(vars(home)))


def _imported(name: str, taken: tuple[str, ...], package: str, reading: _Reading) -> bytes:
    return _hash(*(source.encode() for source in own_code.imported_sources(name, taken, package)))


def _state(value: Any) -> object:
    """Returns what a pickle of the object would hold. Of one that has no pickle, such as a lock, that is nothing."""
    try:
        if (reduced := generators.reduce(value, [])) is NotImplemented:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        if isinstance(reduced, str):  # It goes by its name, as a function with a cache does.
            return reduced, getattr(value, "__wrapped__", None)
        _, _, _, items, pairs = (*reduced, None, None, None)[:5]
        pairs = pairs and list(pairs)
        is_ordered = type(value).__name__ != "defaultdict"
        return reduced[:3], items and list(items), pairs if is_ordered else dict(pairs or ())
    except RecursionError:
        raise
    except Exception:  # A library's object may raise anything.
        return None
