"""A task's files, as its worker writes and reads them."""

import contextlib
import errno
import os

from ensemble.worker.protocol import Start

FULL = (errno.ENOSPC, errno.EDQUOT)
_OUTPUT = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND


def prepare(task: Start) -> None:
    used = not _make(task["sandbox"])
    for directory in {os.path.dirname(task["stdout"]), os.path.dirname(task["stderr"])} - {task["sandbox"]}:
        _make(directory)
    # The scripts too, rather than overwrite them: bash reads as it goes, and a lost node may come back.
    for path in filter(None, (task["report"], task["rank_failed"], *task["files"])) if used else ():
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    for path in {task["stdout"], task["stderr"]} if task["attempt"] > 1 else ():
        if os.path.isfile(path):
            os.replace(path, f"{path}.attempt-{task['attempt'] - 1}")
    for path, text in task["files"].items():
        with open(os.open(path, _OUTPUT, 0o777 if path.endswith(".sh") else 0o666), "wb") as stream:
            stream.write(text.encode())


def open_output(path: str) -> int:
    # Without O_NONBLOCK, a named pipe there would stop the whole worker.
    descriptor = os.open(path, _OUTPUT | os.O_NONBLOCK, 0o666)
    os.set_blocking(descriptor, True)
    return descriptor


def read(path: str, last_bytes: int = 0) -> str:
    """The end of a file, or with 0 all of it."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as stream:
            if last_bytes:
                stream.seek(max(0, stream.seek(0, os.SEEK_END) - last_bytes))
            return stream.read(last_bytes or 2**25).decode(errors="replace")
    except OSError:
        return ""


def lack_of_space(directory: str) -> str:
    """The system's words, if nothing more can be written there. Only writing shows a quota."""
    path = f"{directory}/.ensemble-{os.urandom(6).hex()}"
    try:
        with open(path, "xb") as stream:
            stream.write(os.urandom(8192))
    except OSError as error:
        return os.strerror(error.errno) if error.errno and error.errno in FULL else ""
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)
    return ""


def _make(directory: str) -> bool:
    """False if it was there."""
    try:
        os.mkdir(directory)
    except FileExistsError:
        return False
    except FileNotFoundError:
        os.makedirs(directory, exist_ok=True)
    return True
