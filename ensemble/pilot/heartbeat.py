"""Writes the pilot's heartbeat to the file system, for a worker that has lost its connection."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def beating(file: Path, seconds: float) -> Iterator[None]:
    """Rewrites the file every so many seconds while the block runs, and removes it afterwards.

    It does so in a thread, since one step of a large workflow can keep the loop busy for longer.
    """
    stop = threading.Event()

    def beat() -> None:
        try:
            # In place, so that a full disk does not stop it.
            for count in itertools.count(1):
                if stop.wait(seconds):
                    return
                with file.open("r+") as stream:
                    stream.write(f"{count:12}")
        except OSError:
            _remove(file)  # No heartbeat is better than one that seems to have stopped.

    try:
        file.write_text(f"{0:12}")
        threading.Thread(target=beat, daemon=True).start()
    except (OSError, RuntimeError):  # The last, for want of a thread.
        _remove(file)
    try:
        yield
    finally:
        stop.set()
        _remove(file)


def _remove(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()
