"""Tells which attempt at which task a process belongs to, in which job of which session.

All four are packed into a number, the tag. A process inherits it in two ways: as `ENSEMBLE_MARK`, which
launchers carry to other nodes, and as its soft limit on file locks. Linux has not enforced that limit since
2.4, and it outlives `env -i`, `setsid`, closed files and a rewritten process title.

A launched rank is no child of the worker. Its wrapper also puts its own process id into the hard limit.
"""

import hashlib
import os
import resource
from collections.abc import Callable, Collection
from functools import cache
from typing import NamedTuple

from ensemble.worker import process_tree
from ensemble.worker.protocol import MEMORY_FILES

VARIABLE = "ENSEMBLE_MARK"
NODE_VARIABLE = "ENSEMBLE_NODE"
"""As in `launch_methods.rank_variables`. A worker needs it before the pilot can send it any name."""
_ATTEMPT_BITS, _JOB_BITS, _SESSION_BITS = 22, 12, 28
POOLED_PROCESSES = 1 << 16
"""So many of the last numbers are the workers' to give to pooled Python processes."""
ATTEMPTS = (1 << _ATTEMPT_BITS) - POOLED_PROCESSES
"""Attempts are numbered from 1, and added to the job's own tag, which workers and daemons have."""
_FLAG = 1 << (_ATTEMPT_BITS + _JOB_BITS + _SESSION_BITS)  # No limit that a site has set is this high.
_RLIMIT_LOCKS = 10
_WRAPPER_IN_MEMORY = b"/proc/self/fd/%d" % MEMORY_FILES[0]
_HIGHEST_LIMIT, _HIGHEST_PID = 2**63 - 1, 2**22


class Process(NamedTuple):
    """Describes a process by the tags and the node that it has inherited."""

    pid: int
    tags: set[int]
    node: str | None
    """`ENSEMBLE_NODE`, which all that a rank starts has."""
    wrapper: int | None = None
    """The process id of the launched rank that it comes from."""

    def has_outlived_its_rank(self) -> bool:
        # In another namespace the id means another process.
        if self.wrapper is None or _shares(self.pid, "pid") is not True:
            return False
        return not ((status := process_tree.status(self.wrapper)) and status.alive)

    def is_rank(self) -> bool:
        """Returns whether it belongs to a rank, as opposed to a launcher.

        The wrapper sets the variable, and so does not show it itself.
        """
        return self.node is not None or self.is_wrapper()

    def is_guard(self) -> bool:
        """Returns whether it is a rank's guard. See `launch_methods.preemption`."""
        words = process_tree.read(self.pid, "cmdline").split(b"\0")
        return len(words) == 5 and words[1].endswith(b".guard.sh")

    def is_wrapper(self) -> bool:
        """Returns whether it runs a rank's wrapper, from a file or from memory, or is a subshell of one."""
        words = process_tree.read(self.pid, "cmdline").split(b"\0")
        return len(words) == 3 and words[1].endswith((b".rank.sh", _WRAPPER_IN_MEMORY))


def of_job(session: str, job: int) -> int:
    """Returns the tag of a job. `session` is any text that no other session has."""
    digest = int.from_bytes(hashlib.sha256(os.fsencode(session)).digest()[:8], "big")
    own = (digest % (1 << _SESSION_BITS)) << _JOB_BITS | job % (1 << _JOB_BITS)
    return _FLAG | own << _ATTEMPT_BITS


def is_attempt(tag: int, job_tag: int) -> bool:
    return job_tag < tag < job_tag + ATTEMPTS + POOLED_PROCESSES


def is_from_jobs(tag: int, numbers: Collection[int], job_tag: int) -> bool:
    """Returns whether the tag is from another job of the same session, which has one of these `numbers`."""
    is_from_sibling = 0 < (tag ^ job_tag) >> _ATTEMPT_BITS < 1 << _JOB_BITS
    return is_from_sibling and any(
        (number - (tag >> _ATTEMPT_BITS)) % (1 << _JOB_BITS) == 0 for number in numbers
    )


def tag_self(tag: int) -> None:
    """Tags this process, and so those that it starts from now on."""
    try:
        resource.setrlimit(_RLIMIT_LOCKS, (tag, _hard_limit()))
    except (OSError, ValueError):  # A site has lowered the hard limit.
        return


@cache
def _hard_limit() -> int:
    return resource.getrlimit(_RLIMIT_LOCKS)[1]


def look_at(pid: int) -> Process:
    try:
        soft, hard = resource.prlimit(pid, _RLIMIT_LOCKS)
    except (PermissionError, ProcessLookupError):
        return Process(pid, set(), None)
    except OSError:
        soft = hard = 0
    found = {soft}
    wrapper = _HIGHEST_LIMIT - hard if _HIGHEST_LIMIT - _HIGHEST_PID <= hard < _HIGHEST_LIMIT else None
    environment = b"\0" + process_tree.read(pid, "environ")
    if (text := _value(environment, VARIABLE) or "").isdecimal() and len(text) < 20:
        found.add(int(text))
    return Process(pid, {tag for tag in found if tag >= _FLAG}, _value(environment, NODE_VARIABLE), wrapper)


def find(wanted: Callable[[int], bool], node: str | None) -> list[Process]:
    """Returns the processes on this node with a wanted tag. `node` is None beside the pilot."""
    seen = (look_at(pid) for pid in process_tree.everyone() if pid != os.getpid())
    return [each for each in seen if any(map(wanted, each.tags)) and _is_here(each, node)]


def _is_here(process: Process, node: str | None) -> bool:
    """Returns whether the process is on this node. Nodes that are containers on one host can share /proc."""
    if node is not None and process.node is not None:
        return process.node == node
    return _shares(process.pid, "uts") is not False or process.node == os.uname().nodename


def _shares(pid: int, namespace: str) -> bool | None:
    try:
        return os.readlink(f"/proc/{pid}/ns/{namespace}") == os.readlink(f"/proc/self/ns/{namespace}")
    except OSError:
        return None


def _value(environment: bytes, name: str) -> str | None:
    _, found, rest = environment.partition(b"\0" + name.encode() + b"=")
    return os.fsdecode(rest.partition(b"\0")[0]) if found else None
