"""Packs a Python value as one line of text, whose large parts are in the store.

The line is `BUFFERS;PIECES`. Both are lists with commas: names of out-of-band buffers, and the pieces of the
pickle stream, each in base64 or, after `@`, by name. The stream may hold several pickles that share one memo,
so that a large argument has a piece of its own and yet keeps its ties to the others. The last is the value. A
line that is itself too long is stored, and is then `&` and its name.
"""

import contextlib
import io
import marshal
import pickle
import sys
import types
import weakref
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache, partial
from operator import methodcaller
from typing import Any

from . import classes
from .store import Store

INLINE_BYTES = 2048
_OUT_OF_BAND_BYTES = 2**18
_ATOMS = frozenset({type(None), bool, int, float, complex})
_SHARED = "ensemble.functions.packing"
_SHARED_BYTES, _SETTER_BYTES = _SHARED.encode(), classes.SETTER.encode()
_HEADER_BYTES = 11
"""The protocol's two bytes, the opcode of a frame, and the frame's length."""

Unchanged = dict[int, tuple["weakref.ref[Any]", str]]
"""The buffers that have been stored since the user's code last ran, by the `id` of their owners."""


class Shared:
    """Holds a snapshot, from `Executor.share`. Anywhere in a call's arguments it stands for the value."""

    def __init__(self, packed: str, store: Store) -> None:
        self._packed, self._store = packed, store

    def __reduce__(self) -> Any:
        raise pickle.PicklingError("a shared value can only be given to the Executor that made it")


def shared_value(packed: str) -> object:
    """Stands for a shared value in a pickle.

    Only its name is used: `_Unpickler` puts another function in its place.
    """
    raise NotImplementedError


def result_of(uid: str, *task: object) -> object:
    """Stands for a future in a pickle, in the same way. That of a `Task` also has its class and its attributes."""
    raise NotImplementedError


def is_small(value: object) -> bool:
    """Returns whether a value is immutable, and the same to every pickler."""
    kind = type(value)
    return kind in _ATOMS or ((kind is str or kind is bytes) and len(value) < 256)  # type: ignore[arg-type]


def pack_small(value: object, store: Store) -> str:
    """Packs what is made of `is_small` values alone, without cloudpickle."""
    return ";" + _piece(pickle.dumps(value, 5), store, INLINE_BYTES)


def pack(
    value: object,
    store: Store,
    parts: Iterable[object] = (),
    inline: int = INLINE_BYTES,
    unchanged: Unchanged | None = None,
    reduce: Callable[[object], Any] | None = None,
) -> str:
    """Returns the line for a value, and puts its large parts into the store.

    `parts` are members of `value` that other values may have too. `reduce` is asked before cloudpickle.
    """
    names: list[str] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if len(data := buffer.raw()) < _OUT_OF_BAND_BYTES:
            return True
        names.append(store.put(data) if unchanged is None else _put_once(data, store, unchanged))
        return False

    stream = io.BytesIO()
    pickler = _pickler()(stream, 5, in_band)
    pickler.store, pickler.reduce = store, reduce
    cuts = [0]
    for part in parts:
        start = stream.tell()
        pickler.dump(part)
        if stream.tell() - start > INLINE_BYTES:
            cuts += (start, stream.tell())
    pickler.dump(value)
    # This copies nothing either, and Python complains if it collects a stream along with its `getbuffer()`.
    whole = memoryview(stream.getvalue())
    pieces = [
        whole[start:end] for start, end in zip(cuts, [*cuts[1:], len(whole)], strict=True) if start < end
    ]
    line = f"{','.join(names)};{','.join(_piece(piece, store, inline) for piece in pieces)}"
    return line if len(line) <= 2 * INLINE_BYTES else "&" + store.put(memoryview(line.encode()))


def unpack(packed: str, store: Store, mapped: bool, result_of: Callable[..., object] = result_of) -> Any:
    """Returns a value of its own each time. If `mapped`, its large buffers rest on the store's files."""
    if packed[0] == ";" and "," not in packed and "@" not in packed:  # As nearly all small values are.
        return load(a2b_base64(packed[1:]), "", store, mapped, result_of)
    names, pieces = halves(packed, store)
    return load(stream_of(pieces, store), names, store, mapped, result_of)


def halves(packed: str, store: Store) -> tuple[str, str]:
    """Returns the two lists of a line: the names of its buffers, and its pieces."""
    names, _, pieces = (store.read(packed[1:]).decode() if packed[0] == "&" else packed).partition(";")
    return names, pieces


def stream_of(pieces: str, store: Store) -> bytes:
    return b"".join([store.read(p[1:]) if p[0] == "@" else a2b_base64(p) for p in pieces.split(",")])


def load(
    data: bytes, names: str, store: Store, mapped: bool, result_of: Callable[..., object] = result_of
) -> Any:
    buffers = list(map(store.map if mapped else store.copy, names.split(","))) if names else None
    is_special = data.find(_SHARED_BYTES) >= 0 or data.find(_SETTER_BYTES) >= 0
    # One frame is one pickle, for which this is several times quicker.
    if not is_special and data[2:_HEADER_BYTES] == _frame_header(len(data) - _HEADER_BYTES):
        return pickle.loads(data, buffers=buffers)
    stream = io.BytesIO(data)
    if is_special:
        own = {"shared_value": lambda inner: unpack(inner, store, mapped), "result_of": result_of}
        unpickler: pickle.Unpickler = _Unpickler(stream, buffers, own)
    else:
        unpickler = pickle.Unpickler(stream, buffers=buffers)
    value = unpickler.load()
    while stream.tell() < len(data):
        value = unpickler.load()
    return value


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, buffers: Any, own: Mapping[str, object]) -> None:
        """`own` has the functions that take the places of this module's."""
        super().__init__(stream, buffers=buffers)
        self._own = own

    def find_class(self, module: str, name: str) -> Any:
        if module == _SHARED and name in self._own:
            return self._own[name]
        found = super().find_class(module, name)
        is_setter = name == classes.SETTER and module.startswith("cloudpickle.")
        return partial(classes.fill_in, found) if is_setter else found


@lru_cache(maxsize=256)
def _frame_header(length: int) -> bytes:
    return pickle.FRAME + length.to_bytes(8, "little", signed=True)


def _piece(data: bytes | memoryview, store: Store, inline: int) -> str:
    return (
        b2a_base64(data, newline=False).decode() if len(data) <= inline else "@" + store.put(memoryview(data))
    )


def _put_once(data: memoryview, store: Store, unchanged: Unchanged) -> str:
    owner, name = unchanged.get(id(data.obj), (None, ""))
    if owner is None or owner() is not data.obj:
        name = store.put(data)
        with contextlib.suppress(TypeError):  # Not everything can be referred to weakly.
            if memoryview(data.obj).nbytes == len(data):
                unchanged[id(data.obj)] = weakref.ref(data.obj), name
    return name


@cache
def _pickler() -> Any:
    import cloudpickle  # Late, since most calls return something that needs none.

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        store: Store
        reduce: Callable[[object], Any] | None

        def reducer_override(self, value: Any) -> Any:
            if type(value) is Shared and value._store is self.store:
                return shared_value, (value._packed,)
            if type(value) is types.CodeType:
                return _reduce_code(value)
            # NumPy would copy a strided view into the stream, and every call would get a copy of that.
            if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and not (
                value.flags.forc or value.nbytes < _OUT_OF_BAND_BYTES or value.dtype.hasobject
            ):
                return value.copy().__reduce_ex__(5)
            if self.reduce and (reduced := self.reduce(value)) is not NotImplemented:
                return reduced
            return classes.send(value, super().reducer_override(value))

    return Pickler


def _reduce_code(code: types.CodeType) -> tuple[Callable[..., object], tuple[object]]:
    """Says how code is pickled. cloudpickle would drop the file's name, which a traceback needs."""
    try:
        return marshal.loads, (marshal.dumps(code, 2),)  # Format 2 is the same each time.
    except ValueError:  # From Python 3.14, the slice in `x[1:]` is a constant, which that format cannot hold.
        return methodcaller("replace", co_consts=code.co_consts), (code.replace(co_consts=()),)
