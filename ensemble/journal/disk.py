"""Wraps the calls to the file system that a session's processes coordinate by.

Another host's file can look shorter, older or missing for a while, but a rename of a name that is gone always fails.
The simulator in the tests replaces this class by a file system that does its worst within those rules.
"""

import contextlib
import os
from pathlib import Path


class Disk:
    """Reads and writes files. Each method raises `OSError` as its system call does."""

    def names(self, directory: Path) -> list[str]:
        """Lists a directory. Unlike a look at one name, that shows new files at once."""
        return os.listdir(directory)

    def read(self, file: Path, start: int = 0, size: int = -1) -> bytes:
        # Opened anew each time: NFS promises fresh data only at an open.
        with file.open("rb") as stream:
            stream.seek(start)
            return stream.read(size)

    def read_uncached(self, file: Path, start: int) -> bytes:
        """Reads to the file's true end, through a new name, for which this host has nothing cached."""
        link = file.with_name(f".{file.name}.{self.unique_word()}")
        try:
            os.link(file, link)
        except OSError:  # The disk is full, or has no hard links.
            return self.read(file, start)
        try:
            return self.read(link, start)
        finally:
            with contextlib.suppress(OSError):
                link.unlink()

    def read_end(self, file: Path, size: int) -> bytes:
        """Reads at most so many of a file's last bytes."""
        # Not blocking, in case a task has left a named pipe there.
        with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - size))
            return stream.read(size)

    def is_same(self, one: Path, other: Path) -> bool:
        """Returns whether two paths lead to one file or directory."""
        return one.samefile(other)

    def modified(self, file: Path) -> float:
        """Returns when a file was last written, by the file server's clock."""
        return file.stat().st_mtime

    def create(self, file: Path, mode: int = 0o666) -> int:
        """Makes a file that is not there yet, and returns its descriptor."""
        return os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)

    def write(self, descriptor: int, data: bytes, offset: int) -> None:
        rest = memoryview(data)
        while rest:
            written = os.pwrite(descriptor, rest, offset)
            rest, offset = rest[written:], offset + written

    def sync(self, descriptor: int) -> None:
        os.fsync(descriptor)

    def sync_file(self, file: Path) -> None:
        """Syncs what another process on this host has written."""
        descriptor = os.open(file, os.O_RDONLY)
        try:
            self.sync(descriptor)
        finally:
            self.close(descriptor)

    def close(self, descriptor: int) -> None:
        os.close(descriptor)

    def rename(self, old: Path, new: Path) -> None:
        os.rename(old, new)

    def remove(self, file: Path) -> None:
        file.unlink(missing_ok=True)

    def make_directory(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)

    def reserve(self, file: Path, size: int) -> None:
        """Writes a file that takes so much room, even where zeros would take none."""
        file.write_bytes(os.urandom(size))

    def unique_word(self) -> str:
        """Returns a part for a name that no other process will choose. Process ids repeat between hosts."""
        return os.urandom(6).hex()

    def write_whole(self, file: Path, data: bytes, mode: int = 0o666, durable: bool = False) -> None:
        """Writes a file so that readers see all of it or none of it; if `durable`, even after this node's crash."""
        partial = file.with_name(f".{file.name}.{self.unique_word()}")
        try:
            descriptor = self.create(partial, mode)
            try:
                self.write(descriptor, data, 0)
                if durable:
                    self.sync(descriptor)
            finally:
                self.close(descriptor)
            try:
                self.rename(partial, file)
            except FileNotFoundError:
                # NFS repeats a request whose answer was lost, and the repetition of a rename fails.
                if partial.name in self.names(file.parent):
                    raise
        except OSError:
            with contextlib.suppress(OSError):
                self.remove(partial)
            raise


DISK = Disk()
