"""Keeps bytes that are too many for a message, in files that are named by their content."""

import contextlib
import hashlib
import mmap
import os
import threading

_BLOCK = 2**18
_SAMPLES = 64
_MOST_REMEMBERED = 4096


class Store:
    """Writes each distinct piece of data once, and reads it back by its name."""

    def __init__(self, directory: str | None = None) -> None:
        """Makes a store. Until it has a directory, it only keeps references to what it is given."""
        self.directory = directory
        self.written = 0
        """Bytes, so far."""
        self._waiting: dict[str, memoryview] = {}
        self._lookalikes: dict[tuple[int, int], str] = {}
        self._known: set[str] = set()

    def open(self, directory: str) -> None:
        self.directory = directory
        while self._waiting:
            self._write(*self._waiting.popitem())

    def put(self, data: memoryview) -> str:
        # Comparing is several times faster than hashing, and a few bytes tell what to compare with.
        look = (len(data), hash(data[:: len(data) // _SAMPLES].tobytes())) if len(data) > _BLOCK else None
        if look and (name := self._lookalikes.get(look)) and self._holds(name, data):
            return name
        name = hashlib.sha256(data).hexdigest()[:32]
        if self.directory is None:
            self._waiting[name] = data
        elif name not in self._known:
            self._write(name, data)
        if look:
            self._lookalikes[look] = name
        if len(self._known) > _MOST_REMEMBERED:
            self._known.clear()
            self._lookalikes.clear()
        return name

    def read(self, name: str) -> bytes:
        with open(self._find(name), "rb") as stream:
            return stream.read()

    def copy(self, name: str) -> bytearray:
        with open(self._find(name), "rb") as stream:
            stream.readinto(data := bytearray(os.fstat(stream.fileno()).st_size))
        return data

    def map(self, name: str) -> mmap.mmap | bytearray:
        """Maps a file copy on write: a node holds the pages once, and a change stays with whoever made it.

        Nothing ever closes the mapping. It goes with the last reference to it, on whichever thread.
        """
        try:
            with open(self._find(name), "rb") as stream:
                return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
        except OSError:  # Some file systems cannot be mapped.
            return self.copy(name)

    def _find(self, name: str) -> str:
        if not os.path.exists(path := f"{self.directory}/{name}"):
            os.listdir(self.directory)  # This refreshes NFS's memory that the file was not there.
        return path

    def _holds(self, name: str, data: memoryview) -> bool:
        if self.directory is None:
            return False
        block = bytearray(_BLOCK)
        with contextlib.suppress(FileNotFoundError), open(f"{self.directory}/{name}", "rb", 0) as stream:
            for start in range(0, len(data), _BLOCK):
                del block[stream.readinto(block) :]
                # A bytearray compares with memcmp; a view does not.
                if block != data[start : start + _BLOCK]:
                    return False
            return True
        return False

    def _write(self, name: str, data: memoryview) -> None:
        if not os.path.exists(path := f"{self.directory}/{name}"):
            write_whole(path, data)
            self.written += len(data)
        self._known.add(name)


def write_whole(path: str, data: bytes | memoryview) -> None:
    partial = f"{path}.{os.urandom(4).hex()}.{threading.get_ident()}"
    try:
        with open(partial, "wb") as stream:
            stream.write(data)
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
