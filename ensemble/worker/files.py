"""A task's files, as its worker's helpers write and read them."""

import contextlib
import errno
import os

from ensemble.worker.protocol import RunCommand, Start

FULL = (errno.ENOSPC, errno.EDQUOT)
_OUTPUT = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND


def prepare(task: Start | RunCommand) -> None:
    sandbox, outputs = task["sandbox"], {task["stdout"], task["stderr"]} - {""}
    if task["op"] == "run":
        own, earlier = task["record"], [f"{sandbox}/{task['uid']}.rank.sh"]
    else:
        own, earlier = not task["script"], [task["report"], task["rank_failed"], *task["files"]]
    used = own and not _make(task["temporary"] or sandbox if task["op"] == "start" else sandbox)
    for directory in {path.rpartition("/")[0] or "/" for path in outputs} - {sandbox}:
        _make(directory)
    # The scripts too, rather than overwrite them: bash reads as it goes, and a lost node may come back.
    for path in filter(None, earlier) if used else ():
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    for path in outputs if task["attempt"] > 1 else ():
        if os.path.isfile(path):
            os.replace(path, f"{path}.attempt-{task['attempt'] - 1}")
    for path, text in task["files"].items() if task["op"] == "start" else ():
        write(path, text)


def write(path: str, text: str) -> None:
    descriptor = os.open(path, _OUTPUT, 0o777 if path.endswith(".sh") else 0o666)
    try:
        data = memoryview(text.encode(errors="surrogateescape"))
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)


def open_output(path: str) -> int:
    # Without O_NONBLOCK, the task would wait for ever at a named pipe that nobody reads.
    descriptor = os.open(path, _OUTPUT | os.O_NONBLOCK, 0o666)
    os.set_blocking(descriptor, True)
    return descriptor


def nameless(text: str) -> int:
    """Returns the descriptor of a new file on the node that has no name, and so goes with its last descriptor.

    `os.memfd_create` would do, but a Python that was built for an old C library lacks it.
    """
    try:
        return _nameless("/dev/shm", text)
    except OSError:  # A container may have none, or a task may have filled it.
        return _nameless("/tmp", text)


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


def _nameless(directory: str, text: str) -> int:
    path = f"{directory}/.ensemble-{os.urandom(8).hex()}"
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
        os.unlink(path)
        stream.write(text.encode())
        return os.dup(stream.fileno())


def _make(directory: str) -> bool:
    """False if it was there."""
    try:
        os.mkdir(directory)
    except FileExistsError:
        return False
    except FileNotFoundError:
        os.makedirs(directory, exist_ok=True)
    return True
