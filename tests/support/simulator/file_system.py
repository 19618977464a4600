"""Plays a shared file system that does its worst within the rules of `ensemble/journal/disk.py`.

A listing and a rename are true. A read may come from the node's cache, and so be shorter, older or missing. What has
not been synced can be lost when its node crashes.
"""

import errno
import math
import os
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import PurePosixPath
from types import SimpleNamespace

from ensemble.journal.disk import Disk

_WRITE_BACK_SECONDS = 30
_SEEN_AT_ONCE = "session.json"
"""No node asks for it before it is there. If one could not see it, it could not see the job's script either."""


class SimulatedPath(PurePosixPath):
    """Has no methods that reach real files, so code that goes round `Disk` fails. Joins are cached, for speed."""

    __truediv__ = lru_cache(2**14)(PurePosixPath.__truediv__)
    with_name = lru_cache(2**14)(PurePosixPath.with_name)

    def resolve(self):
        return self

    def stat(self):
        """Gives only the owner: all simulated files are this user's."""
        return SimpleNamespace(st_uid=os.geteuid())


@lru_cache(2**14)
def _split(path):
    return os.path.split(path)


@dataclass(eq=False, slots=True)
class File:
    node: object
    """The one that writes it."""
    created: float
    written: float
    data: bytearray = field(default_factory=bytearray)
    durable: int = 0
    """How many bytes have reached the server."""
    padding: int = 0
    """Room that it takes besides its data."""


def _error(number, path):
    return OSError(number, os.strerror(number), str(path))


class FileSystem:
    """Holds what is true. `on_change(folder, name)` is called when a file has been put in place."""

    def __init__(self, timeline, on_change):
        self._timeline, self.on_change = timeline, on_change
        self.folders = {}
        """The files of each folder, by name."""
        self.room = math.inf
        self.reports_late = False
        """Whether a lack of room shows only in a sync, which then drops the data, as on NFS."""

    def folder(self, path):
        if (found := self.folders.get(str(path))) is None:
            raise _error(errno.ENOENT, path)
        return found

    def find(self, path):
        folder, name = _split(path)
        return self.folders.get(folder, {}).get(name)

    def make_folder(self, path):
        if str(path) not in self.folders:
            self._need_room(path)
            self.folders[str(path)] = {}

    def create(self, path, node):
        folder, name = _split(path)
        if name in (files := self.folder(folder)):
            raise _error(errno.EEXIST, path)
        self._need_room(path)
        file = files[name] = File(node, self._timeline.now, self._timeline.now)
        return file

    def write(self, file, data, offset):
        """Writes as much as there is room for."""
        whole = len(data)
        if not self.reports_late:
            data = data[: min(whole, max(0, len(file.data) - offset) + self.room)]
            self.room -= max(0, offset + len(data) - len(file.data))
        file.data.extend(bytes(max(0, offset - len(file.data))))
        file.data[offset : offset + len(data)] = data
        file.written = self._timeline.now
        if len(data) < whole:
            raise _error(errno.ENOSPC, "")

    def sync(self, file):
        if self.reports_late:
            if len(file.data) - file.durable > self.room:
                del file.data[file.durable :]
                raise _error(errno.EDQUOT, "")
            self.room -= len(file.data) - file.durable
        file.durable = len(file.data)

    def rename(self, old, new):
        folder, name = _split(new)
        if str(old) in self.folders:
            if self.folders.get(str(new)):
                raise _error(errno.ENOTEMPTY, new)
            self.folders[str(new)] = self.folders.pop(str(old))
            self.on_change(str(new), "")
        elif self.find(old) is None:
            raise _error(errno.ENOENT, old)
        else:
            old_folder, old_name = _split(old)
            self.folder(folder)[name] = self.folders[old_folder].pop(old_name)
            self.on_change(folder, name)

    def remove(self, path):
        folder, name = _split(path)
        if file := self.folders.get(folder, {}).pop(name, None):
            self.room += len(file.data) + file.padding

    def put(self, path, data, node):
        """Does what a shell's `echo >` does. On a full disk, that leaves an empty file or none."""
        folder, name = _split(path)
        if self.room or name in self.folders[folder]:
            now = self._timeline.now
            self.folders[folder][name] = File(node, now, now, bytearray(data if self.room else b""))
            node.cache.pop(path, None)
            self.on_change(folder, name)

    def crash(self, node, random):
        """Loses a part of what a node had not synced, and returns how many files that has harmed."""
        recent = self._timeline.now - _WRITE_BACK_SECONDS
        files = (file for folder in self.folders.values() for file in folder.values())
        dirty = [f for f in files if f.node is node and f.durable < len(f.data) and f.written > recent]
        for file in dirty:
            start, end = sorted(random.randint(file.durable, len(file.data)) for _ in range(2))
            if random.random() < 0.3:
                file.data[start:end] = bytes(end - start)
            else:
                del file.data[random.choice([file.durable, start]) :]
            file.durable = len(file.data)
        return len(dirty)

    def _need_room(self, path):
        if not self.room:
            raise _error(errno.ENOSPC, path)


class TrueDisk(Disk):
    """Reads what is true, and leaves no trace. The checks use it."""

    def __init__(self, files):
        self._files = files

    def names(self, directory):
        return list(self._files.folder(directory))

    def read(self, file, start=0, size=-1):
        if (found := self._files.find(file)) is None:
            raise _error(errno.ENOENT, file)
        return bytes(found.data[start : None if size < 0 else start + size])


class SimulatedDisk(Disk):
    """Is one process's way to the file system. At each call, others may run, and any fault may happen."""

    def __init__(self, world, process):
        self._world, self._files, self._step = world, world.files, world.step
        self._process, self._node = process, process.node

    def names(self, directory):
        self._step("list", directory)
        return list(self._files.folder(directory))

    def read(self, file, start=0, size=-1):
        self._step("read", file)
        found, length = self._look(file)
        return bytes(found.data[start : length if size < 0 else min(length, start + size)])

    def read_uncached(self, file, start):
        self._step("read uncached", file)
        found, length = self._look(file)
        if self._files.room:  # For the link. The server makes it, and so knows if the file has been replaced.
            found = self._files.find(file) or found
            length = self._fetch(found)
        return bytes(found.data[start:length])

    def read_end(self, file, size):
        return self.read(file)[-size:]

    def modified(self, file):
        self._step("stat", file)
        return self._look(file)[0].written

    def is_same(self, one, other):
        return str(one) == str(other)

    def create(self, file, mode=0o666):
        self._step("create", file)
        return self._files.create(file, self._node)

    def write(self, descriptor, data, offset):
        # No other thread may run here, since the journal's writer holds a real lock.
        self._world.check_alive()
        if self._world.faults.happens("torn write"):
            self._files.write(descriptor, data[: self._world.random.randrange(len(data) + 1)], offset)
            self._world.kill(self._process)
            self._world.check_alive()
        self._files.write(descriptor, data, offset)

    def sync(self, descriptor):
        self._step("sync", is_critical=True)
        try:
            self._files.sync(descriptor)
        except OSError:
            self._world.faults.note("failed sync")
            self._world.truth.forgive_uncommitted(descriptor.node)
            raise

    def sync_file(self, file):
        self.sync(self._look(file)[0])

    def close(self, descriptor):
        self._world.check_alive()

    def rename(self, old, new):
        self._step("rename", new, is_critical=True)
        self._files.rename(old, new)
        self._node.cache.pop(new, None)
        self._step("renamed", is_critical=True)
        if self._world.faults.happens("repeated rename"):
            raise _error(errno.ENOENT, old)

    def remove(self, file):
        self._step("remove", file)
        self._files.remove(file)
        self._node.cache.pop(file, None)

    def make_directory(self, directory):
        self._step("make directory", directory)
        self._files.make_folder(directory)

    def reserve(self, file, size):
        self.remove(file)
        found = self._files.create(file, self._node)
        found.padding = min(size, self._files.room)
        self._files.room -= found.padding

    def unique_word(self):
        return f"{next(self._world.numbers):03x}"

    def _look(self, path):
        """Returns the file that this node takes a path for, and the length that it takes it to have."""
        world, found = self._world, self._files.find(path)
        now, lag = world.timeline.now, world.faults.lag
        if found and found.node is self._node:
            return found, len(found.data)
        seen, length, expires = self._node.cache.get(path, (None, 0, 0))
        if now >= expires:
            seen, length = found, len(found.data) if found else 0
            if lag and found and not str(path).endswith(_SEEN_AT_ONCE) and world.random.random() < 0.3:
                if now < found.created + lag and not expires:
                    seen = None
                elif now < found.written + lag:
                    length = world.random.randint(0, length)
            if seen:
                self._fetch(seen, length)
            if lag and (seen or not str(path).endswith(_SEEN_AT_ONCE)):
                self._node.cache[path] = seen, length, now + lag * world.random.random()
        if found and (seen is not found or length < len(found.data)):
            world.faults.note(
                "hidden file" if seen is None else "shorter file" if seen is found else "older file"
            )
        if seen is None:
            raise _error(errno.ENOENT, path)
        return seen, length

    def _fetch(self, file, length=math.inf):
        """Notes that another node has read a file, which it can only through the server, and returns the length."""
        length = min(length, len(file.data))
        if file.node is not self._node:
            file.durable = max(file.durable, length)
        return length
