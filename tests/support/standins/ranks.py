"""Really starts ranks: each in its own process group, under its node's name and on its CPUs if it can."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

_LIBC = ctypes.CDLL(None)
_NEW_UTS, _NEW_USER, _SET_PARENT_DEATH_SIGNAL = 0x04000000, 0x10000000, 1
_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_GRACE_SECONDS = 2


@dataclass
class Rank:
    node: str
    env: dict = field(default_factory=dict)
    cpus: list = field(default_factory=list)


def number(ranks, names, local_names=()):
    """Sets each rank's number, and its number on its node, in these variables."""
    seen = Counter()
    for index, rank in enumerate(ranks):
        rank.env |= dict.fromkeys(names, str(index)) | dict.fromkeys(local_names, str(seen[rank.node]))
        seen[rank.node] += 1
    return ranks


def become_daemon(forwarded=_ENDING, outlive_client=False):
    """Returns in a child in its own session, as a node's daemon would be. The parent exits as it does."""
    if child := os.fork():
        for ending in forwarded:
            signal.signal(ending, lambda *_: os.kill(child, signal.SIGTERM))
        os._exit(_shell_status(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
    os.setsid()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    if not outlive_client:
        _LIBC.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)


def run(ranks, command, env=None, ends_all=any, alive=lambda: True):
    """The ranks' worst exit status. `ends_all` gets the statuses so far, in the order of their exits."""
    running, statuses, started = [], [], []
    # A worker looks through its node's processes, which must not be those of a thousand nodes.
    if os.environ.get("STANDIN_OWN_PROCESS_TABLES"):
        command = ["unshare", "--pid", "--mount-proc", "--kill-child", *command]
    try:
        for rank in ranks:
            process = subprocess.Popen(
                command,
                env={**(os.environ if env is None else env), **rank.env},
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                preexec_fn=partial(_enter, rank),  # noqa: PLW1509 (there are no threads)
            )
            started.append(process)
        running = started
        while running and not (statuses and ends_all(statuses)):
            if not alive():
                sys.exit("the launcher's daemon is gone")
            time.sleep(0.01)
            if not os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                continue  # One call for all, since there may be a thousand.
            statuses += [_shell_status(p.returncode) for p in running if p.poll() is not None]
            running = [p for p in running if p.returncode is None]
        return max(statuses)
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    finally:
        _end(started)


def _enter(rank):
    user, group = os.geteuid(), os.getegid()
    if _LIBC.unshare(_NEW_UTS) == 0:
        socket.sethostname(rank.node.split(".")[0])
    elif _LIBC.unshare(_NEW_USER | _NEW_UTS) == 0:
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        with suppress(OSError):
            for name, text in maps.items():
                with open(f"/proc/self/{name}", "w") as file:
                    file.write(text)
            socket.sethostname(rank.node.split(".")[0])
    if rank.cpus and set(rank.cpus) <= os.sched_getaffinity(0):
        os.sched_setaffinity(0, rank.cpus)


def _end(processes):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    deadline = time.monotonic() + _GRACE_SECONDS
    for ending in (signal.SIGTERM, signal.SIGKILL):
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, ending)
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))


def _shell_status(code):
    return 128 - code if code < 0 else code
