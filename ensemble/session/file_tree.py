"""Lists, copies and removes trees of files for staging. No half file ever stands under its final name."""

import contextlib
import errno
import os
import re
import shutil
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ensemble import paths
from ensemble.session.rehearsal_files import RehearsalFiles

PARTIAL = re.compile(r"\.partial-[0-9a-f]{12}")
"""The name of a copy that is not whole yet."""
_CHUNK_BYTES = 8 * 2**20


class TransferError(Exception):
    """A file could not be staged. The message names the path and the cause."""

    def __init__(self, message: str, topic: str, errno: int | None = None, target: str = "") -> None:
        """`topic` is that of a `Cause`. `errno` is the system's error, and `target` what was being written then."""
        super().__init__(message)
        self.topic, self.errno, self.target = topic, errno, target

    @classmethod
    def of(cls, error: OSError) -> "TransferError":
        """Returns the error for a failure outside of any one entry, such as that of a sandbox or a log."""
        return cls(str(error), f"errno {error.errno}", error.errno, str(error.filename or ""))


class Item(Struct, frozen=True, array_like=True, gc=False):
    """Describes one name in a source tree, as it was when it was staged."""

    kind: Literal["file", "directory", "link", "pipe", "special"]
    """A special file, such as a socket, can be moved but not copied."""
    mode: int = 0
    size: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0


Listing = dict[str, Item]
"""The items of a tree by their relative paths, each after its directory. The top has the empty path."""


def scan(source: Path, without: Iterable[str | Path] = ()) -> Listing:
    """Lists a file or a tree, leaving out the directories `without`. Only a link at the very top is followed."""
    status = source.stat()
    if not stat.S_ISDIR(status.st_mode):
        if not (stat.S_ISREG(status.st_mode) or source.samefile(os.devnull)):
            return {"": Item("special")}
        # Inputs are often kept read-only, and the task is to have a copy of its own.
        mode = status.st_mode & 0o775 | stat.S_IWUSR
        return {"": Item("file", mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns)}
    left_out = [os.stat(path) for path in without if os.path.isdir(path)]
    listing, unread = {"": _item(status)}, [""]
    while unread:
        directory = unread.pop()
        for name in sorted(os.listdir(source / directory)):
            if PARTIAL.fullmatch(name):
                continue
            path = os.path.join(directory, name)
            status = os.lstat(source / path)
            if stat.S_ISDIR(status.st_mode):
                if any(os.path.samestat(status, other) for other in left_out):
                    continue
                unread.append(path)
            listing[path] = _item(status)
    return listing


def _item(status: os.stat_result) -> Item:
    mode = status.st_mode
    if stat.S_ISDIR(mode):
        return Item("directory", stat.S_IMODE(mode), 0, status.st_mtime_ns)
    if stat.S_ISLNK(mode):
        return Item("link", 0, 0, status.st_mtime_ns, status.st_ctime_ns)
    if stat.S_ISFIFO(mode):
        return Item("pipe", mode & 0o777)
    if not stat.S_ISREG(mode):
        return Item("special")
    # Without the set-id bits, since the copy may have another owner.
    return Item("file", mode & 0o777, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def is_directory(path: Path) -> bool:
    """Returns whether `path` is a directory itself, and no link to one."""
    return path.is_dir() and not path.is_symlink()


def is_as_copied(path: Path, item: Item) -> bool:
    """Returns whether nothing has changed or replaced the copy of `item` at `path`."""
    status, modified = path.lstat(), item.mtime_ns
    if item.kind != "file":
        return stat.S_ISLNK(status.st_mode) if item.kind == "link" else stat.S_ISFIFO(status.st_mode)
    # Some file systems keep coarser times. Lustre has whole seconds.
    times = (modified - modified % unit for unit in (1, 100, 1000, 10**9))
    return stat.S_ISREG(status.st_mode) and status.st_size == item.size and status.st_mtime_ns in times


class TreeCopy:
    """Copies the listed items of `source` as `cp -a` does. A directory that is there already is added to.

    Whatever is new is made under the name `partial`, and renamed when it is whole. `convert` changes a file's
    content on the way.
    """

    def __init__(
        self,
        source: Path,
        listing: Listing,
        partial: str,
        stop: threading.Event,
        rehearsal: RehearsalFiles | None = None,
        is_move: bool = False,
        convert: Callable[[bytes], bytes] | None = None,
    ) -> None:
        self._convert = convert
        self._source, self._listing, self._partial = source, listing, partial
        self._stop, self._rehearsal, self._is_move = stop, rehearsal, is_move
        self._children: dict[str, list[str]] = defaultdict(list)
        for path in filter(None, listing):
            self._children[os.path.dirname(path)].append(path)
        self._copies: dict[tuple[int, int], Path] = {}
        """The first copy of each file that has several names, by its device and inode."""
        self._under_partial: set[tuple[int, int]] = set()
        """The keys of those copies that have yet to be renamed."""

    def merge(self, target: Path, ours: Set[str], current: Set[str], path: str = "") -> None:
        """Copies the item `path` to `target`, leaving out the files that are `current`.

        Of the directories that are there already, only `ours` get the source's mode.
        """
        item = self._listing[path]
        if item.kind != "directory" and path in current:
            return
        target = self._rehearsal.target(target) if self._rehearsal else target
        if not (item.kind == "directory" and is_directory(target)):
            self._under_partial.clear()
            try:
                put_whole(target, self._partial, lambda partial: self._make(path, partial))
                self._follow_rename(target.with_name(self._partial), target)
                return
            except OSError as error:
                # Another task may have staged a directory of this name meanwhile.
                if not (item.kind == "directory" and error.errno in (errno.ENOTEMPTY, errno.EEXIST)):
                    raise
                for key in self._under_partial:
                    del self._copies[key]
        if path in ours:
            target.chmod(item.mode | stat.S_IRWXU)
        for child in self._children[path]:
            self.merge(target / os.path.basename(child), ours, current, child)
        if path in ours:
            _set_mode_and_time(target, item)

    def _make(self, path: str, target: Path) -> None:
        item, source = self._listing[path], self._source / path
        if self._stop.is_set():
            raise TransferError(f"the copy of {source} was stopped", "stopped")
        if item.kind == "directory":
            target.mkdir(mode=item.mode | stat.S_IRWXU)
            for child in self._children[path]:
                self._make(child, target / os.path.basename(child))
        elif item.kind == "link":
            target.symlink_to(self._link_text(path))
        elif item.kind == "pipe":
            os.mkfifo(target)
        elif item.kind == "special":
            raise TransferError(f"cannot copy {source}: it is neither a file nor a directory", "special file")
        else:
            self._copy_file(source, target, item)
        if item.kind == "file" and not (path or self._is_move):
            target.chmod(item.mode)  # A file that is copied on its own is a new one, as from plain `cp`.
        elif item.kind != "link":
            _set_mode_and_time(target, item)
        if self._rehearsal and item.kind != "directory":
            self._rehearsal.note(target)

    def _link_text(self, path: str) -> str:
        """Returns what a link holds. One that leads out of the tree by a relative path must still get there."""
        link = self._source / path
        text = os.readlink(link)
        leaves = os.path.normpath(os.path.join(os.path.dirname(path), text)).partition("/")[0] == ".."
        return str(paths.as_typed(link.resolve())) if leaves and not self._is_move and link.exists() else text

    def _copy_file(self, source: Path, target: Path, item: Item) -> None:
        with source.open("rb", buffering=0) as reader:
            status = os.fstat(reader.fileno())
            if status.st_nlink > 1:
                first = self._copies.setdefault((status.st_dev, status.st_ino), target)
                if first == target:
                    self._under_partial.add((status.st_dev, status.st_ino))
                else:
                    with contextlib.suppress(OSError):  # Not every file system has hard links.
                        os.link(first, target)
                        return
            with open(
                os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, item.mode | 0o600), "wb"
            ) as writer:
                if self._convert:
                    writer.write(self._convert(reader.readall()))
                while chunk := reader.read(min(_CHUNK_BYTES, item.size + 4096)):
                    if self._stop.is_set():
                        raise TransferError(f"the copy of {source} was stopped", "stopped")
                    writer.write(chunk)

    def _follow_rename(self, old: Path, new: Path) -> None:
        for key in self._under_partial:
            self._copies[key] = new / self._copies[key].relative_to(old)


def _set_mode_and_time(path: Path, item: Item) -> None:
    mode = item.mode
    if item.kind == "directory":  # A project's quota can depend on the group that new files inherit.
        mode |= path.stat().st_mode & stat.S_ISGID
    path.chmod(mode)
    if item.mtime_ns:
        with contextlib.suppress(OSError):  # Mounts of object stores refuse it.
            os.utime(path, ns=(time.time_ns(), item.mtime_ns))


def put_whole(target: Path, partial_name: str, make: Callable[[Path], None]) -> None:
    """Has `make` create something beside `target`, under a temporary name, and then replaces `target` with that."""
    partial = target.with_name(partial_name)
    try:
        try:
            make(partial)
        except FileExistsError:  # A staging that was cut off has left it.
            remove(partial)
            make(partial)
        try:
            partial.replace(target)
        except NotADirectoryError:
            if not target.is_symlink():
                raise
            target.unlink()
            partial.replace(target)
    except BaseException:
        with contextlib.suppress(OSError):
            remove(partial)
        raise


def remove(path: Path) -> None:
    """Removes a file or a tree, if it is there, even with read-only directories in it."""
    if not is_directory(path):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
        return
    try:
        shutil.rmtree(path)
    except PermissionError:
        for directory, _, _ in os.walk(path):
            os.chmod(directory, stat.S_IRWXU)
        shutil.rmtree(path)


def bytes_in(directory: Path) -> int:
    """Returns the size of the files below a directory, as far as they can be seen. It follows no link."""
    total = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def sync(path: Path) -> None:
    """Waits until a file or a directory is on the disk, as far as it can be opened."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            sync_open(descriptor)
        finally:
            os.close(descriptor)


def sync_open(descriptor: int) -> None:
    """Waits until an open file is on the disk, if its file system can tell."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
