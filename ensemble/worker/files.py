"""Writes and reads a task's files. The worker leaves that to its helpers."""

import contextlib
import errno
import os
from collections.abc import Iterable

from ensemble.worker.protocol import RunCommand, Start

FULL = (errno.ENOSPC, errno.EDQUOT)
_OUTPUT = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND


def prepare(task: Start | RunCommand) -> None:
    """Makes the task's directories, clears away an earlier attempt's files, and writes those of its launch."""
    sandbox, outputs = task["sandbox"], {task["stdout"], task["stderr"]} - {""}
    if task["op"] == "run":
        has_directory = task["record"]
        home = sandbox
        if task["workdir"]:
            _make(task["workdir"])
        earlier = [script_of(task)]
    else:
        has_directory = not task["script"]
        home = task["temporary"] or sandbox
        earlier = [task["report"], task["rank_failed"], *task["files"]]
    used = has_directory and not _make(home)
    private = task["private"]
    for directory in {private, *(path.rpartition("/")[0] or "/" for path in outputs)} - {sandbox, ""}:
        _make(directory)
    # The scripts too, rather than overwrite them: bash reads as it goes, and a lost node may come back.
    if used:
        for path in filter(None, earlier):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
    private_outputs = [path for path in outputs if os.path.dirname(path) == private] if private else []
    if task["attempt"] > 1:
        for path in (*map(public_name, private_outputs), *outputs):
            if os.path.isfile(path):
                os.replace(path, f"{path}.attempt-{task['attempt'] - 1}")
    if task["op"] == "start":
        for path, text in task["files"].items():
            write(path, text)
            if private and path.endswith(".sh"):
                publish(path)
    for path in private_outputs:
        _make_private_output(path)


def script_of(task: RunCommand) -> str:
    """Returns the path of the task's script. One that bash is to read must not be another session's too."""
    home = task["private"] if "script" in task else ""
    return f"{home or task['sandbox']}/{task['uid']}.rank.sh"


def public_name(path: str) -> str:
    """Returns the name in the sandbox itself of a file in a private directory."""
    private, name = os.path.split(path)
    return f"{os.path.dirname(private)}/{name}"


def publish(path: str) -> None:
    """Gives a file in a private directory its public name too, which the file of another session may have had."""
    public = public_name(path)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(public)
    try:
        os.link(path, public)
    except FileExistsError:  # Another task has got there just now.
        pass
    except OSError:
        # Without hard links there can be only one file, and the public name is the one that is promised.
        os.replace(path, public)
        _point_at_public(path)


def _make_private_output(path: str) -> None:
    """Makes an output file under both of its names, unless a task that shares it has done so."""
    public = public_name(path)
    with contextlib.suppress(OSError):
        if os.path.samefile(path, public):
            return
    # A task may have renamed the public file to keep it, and it must not be emptied by way of this name.
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    if os.path.islink(public) or (os.path.exists(public) and not os.path.isfile(public)):
        _point_at_public(path)  # The user sends the output elsewhere, by a link or a pipe.
    else:
        write(path, "")
        publish(path)


def _point_at_public(path: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.symlink(f"../{os.path.basename(path)}", path)


def write(path: str, text: str) -> None:
    descriptor = os.open(path, _OUTPUT, 0o777 if path.endswith(".sh") else 0o666)
    try:
        _write_all(descriptor, text)
    finally:
        os.close(descriptor)


def _write_all(descriptor: int, text: str) -> None:
    data = text.encode(errors="surrogateescape")
    while data:
        data = data[os.write(descriptor, data) :]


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


def read_nameless(descriptor: int) -> str:
    """Returns up to 1 MiB from the start of such a file. Most are empty, and need no buffer of that size."""
    size = min(os.lseek(descriptor, 0, os.SEEK_END), 2**20)
    return os.pread(descriptor, size, 0).decode(errors="replace") if size else ""


def read(path: str, last_bytes: int = 0) -> str:
    """Returns the end of a file, or with 0 up to 32 MiB from its start; nothing if it cannot be read."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as stream:
            if last_bytes:
                stream.seek(max(0, stream.seek(0, os.SEEK_END) - last_bytes))
            return stream.read(last_bytes or 2**25).decode(errors="replace")
    except OSError:
        return ""


def refresh(directories: Iterable[str]) -> None:
    """Reads each directory. NFS remembers what a name stands for, or that it is not there, until it does that."""
    for directory in directories:
        with contextlib.suppress(OSError, ValueError), os.scandir(directory) as entries:
            next(entries, None)


def lack_of_space(directory: str) -> str:
    """Returns the system's words, if nothing more can be written there. Only writing shows a quota."""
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
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.unlink(path)
        _write_all(descriptor, text)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _make(directory: str) -> bool:
    """Makes a directory. Returns False if it was there."""
    try:
        os.mkdir(directory)
    except FileExistsError:
        return False
    except FileNotFoundError:
        os.makedirs(directory, exist_ok=True)
    return True
