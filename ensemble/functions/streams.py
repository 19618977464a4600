"""Keeps a pooled process's standard output and error, which every call has to find as the first one did."""

import contextlib
import fcntl
import io
import os
import sys

_FIRST_COPY = 206


class Stream:
    """Restores one standard stream after each call, and moves what the call has written into its sandbox."""

    def __init__(self, descriptor: int, name: str, spare: str) -> None:
        """Takes the stream's `name` in `sys`, and the file `spare` that it writes to."""
        self.descriptor, self._name, self._spare = descriptor, name, spare
        self._copy = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _FIRST_COPY)
        self._text: io.TextIOWrapper = getattr(sys, name)
        self._encoding, self._errors = self._text.encoding, self._text.errors

    def restore(self) -> None:
        """Undoes a call's redirecting or closing."""
        if getattr(sys, self._name, None) is not self._text:
            with contextlib.suppress(Exception):
                getattr(sys, self._name).flush()
            # First, since the stream that this drops may close our buffer or descriptor as it goes.
            setattr(sys, self._name, self._text)
        try:
            self._text.flush()
            is_usable = True
        except (OSError, ValueError):  # Closed or detached, or its descriptor is.
            is_usable = False
        os.dup2(self._copy, self.descriptor)
        if not is_usable:
            raw = io.FileIO(self.descriptor, "w", closefd=False)
            self._text = io.TextIOWrapper(raw, self._encoding, self._errors, line_buffering=True)
            setattr(sys, self._name, self._text)
            setattr(sys, f"__{self._name}__", self._text)

    def hand_over(self, sandbox: str, private: str, uid: str) -> None:
        """Moves the output into the call's sandbox, by way of its `private` directory if any, and opens a new file.

        Only a call that prints costs files. The worker may have linked this one already, to show it early.
        """
        spare, name = self._spare, f"{uid}.{self._name.removeprefix('std')}"
        target = f"{private or sandbox}/{name}"
        try:
            os.makedirs(private or sandbox, exist_ok=True)
            os.replace(spare, target)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(spare)  # A rename between two links to one file does nothing.
        except OSError as error:
            with contextlib.suppress(OSError):
                print(f"ensemble: cannot move this output to {target}: {error.strerror}", file=sys.stderr)
            return
        if private:
            with contextlib.suppress(OSError):
                os.unlink(f"{sandbox}/{name}")
            try:
                os.link(target, f"{sandbox}/{name}")
            except OSError:  # Not every file system has hard links.
                with contextlib.suppress(OSError):
                    os.symlink(target, f"{sandbox}/{name}")
        fresh = os.open(spare, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(fresh, self.descriptor)
        os.dup2(fresh, self._copy, inheritable=False)
        os.close(fresh)
