"""One job's life: waits in the queue, runs the script on its first host, and ends it as the system would.

The job's record gives `hosts`, `cwd`, `env`, `seconds` (the walltime), maybe `umask` and `after` (jobs' numbers),
`is_released_by_runs_only` (PBS's rule for `after`), `stdout` and `stderr` (a
path and a mode each), `signals` (for each ending, those that come before KILL), `reach` (whom they reach: the script's
`group`, its `session`, or `all` its descendants), `files` (which exist while the job runs), and `deliver`
(what happens to output at the end: path, mode, source file, text to add).
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.support.standins.flux import Instance
from tests.support.standins.spool import Job, Spool

_LIBC = ctypes.CDLL(None, use_errno=True)
_NEW_UTS, _NEW_MOUNTS, _BIND, _RECURSIVE, _PRIVATE, _SET_SUBREAPER = (
    1 << 26,
    1 << 17,
    4096,
    16384,
    1 << 18,
    36,
)
_SECONDS_BETWEEN_SIGNALS = 3  # The real systems wait 5 to 30.


def main(job):
    while not _ending(job) and ((job.directory.parent / "hold").exists() or job.awaited()):
        # PBS deletes all that is behind a job which is deleted while it waits for another.
        if any(each.read().get("was_held") for each in job.awaited()):
            job.ask("cancel")
        time.sleep(0.02)
    if _ending(job):
        job.update(state="ended", status=None, ending="cancel", leftovers=[], was_held=bool(job.awaited()))
        return
    record = job.read()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A submitter in a shell's background ignores it.
    _move_to(record["hosts"], job.directory / "etc-hosts")
    _LIBC.prctl(_SET_SUBREAPER, 1)
    for path, text in record["files"].items():
        Path(path).write_text(text)
    if record.get("instance"):
        instance = Instance.create(record["instance"], record["hosts"], added_brokers=record["added_brokers"])
        record["files"][str(instance.socket)] = ""
    job.update(state="running", started=time.time() - Spool(job.directory.parent).site.get("seconds_used", 0))
    ending, status, leftovers = None, 127, []
    try:
        with open(*record["stdout"]) as stdout, open(*record["stderr"]) as stderr:
            script = subprocess.Popen(
                [job.script] if job.script.read_text().startswith("#!") else ["/bin/sh", job.script],
                cwd=record["cwd"],
                env=record["env"],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stdout if record["stderr"] == record["stdout"] else stderr,
                start_new_session=True,
                umask=record.get("umask", -1),
            )
        ending = _watch(job, script, record)
        status = script.wait()
        leftovers = _clear()
        for path, mode, source, more in record["deliver"]:
            with open(path, mode + "b") as output:
                output.write(Path(source).read_bytes() + more.encode())
    finally:
        for path in record["files"]:
            Path(path).unlink()
        if ending == "requeue":
            job.update(state="queued", is_requeued=True)
            while _ending(job) != "cancel":
                time.sleep(0.02)
            status, ending = None, "cancel"
        job.update(state="ended", status=status, ending=ending, leftovers=leftovers)


def _ending(job):
    endings = ("cancel", "expire", "preempt", "requeue")
    return next((ending for ending in endings if (job.directory / ending).exists()), None)


def _move_to(hosts, file):
    """Takes the first host's name. The others resolve to this computer, so no name server is asked."""
    # Each has an address of its own, or Open MPI would take all for the host that it runs on.
    numbered = enumerate(dict.fromkeys(hosts), 1)
    lines = [f"127.0.{n // 256}.{n % 256} {host} {host.split('.')[0]}\n" for n, host in numbered]
    file.write_text("".join(["127.0.0.1 localhost\n", *lines]))
    if (
        _LIBC.unshare(_NEW_UTS | _NEW_MOUNTS)
        or _LIBC.mount(None, b"/", None, _RECURSIVE | _PRIVATE, None)
        or _LIBC.mount(bytes(file), b"/etc/hosts", None, _BIND, None)
    ):
        raise OSError(ctypes.get_errno(), "a job needs namespaces of its own")
    socket.sethostname(hosts[0].split(".")[0])


def _watch(job, script, record):
    while not (ending := _ending(job) or (record["seconds"] and not job.seconds_left() and "expire")):
        if _ends(script, 0.03):
            return None
    for name in (*record["signals"].get(ending, record["signals"]["cancel"]), "SIGKILL"):
        for pid, (group, session) in _descendants().items():
            if {"all": script.pid, "group": group, "session": session}[record["reach"]] == script.pid:
                with suppress(ProcessLookupError):
                    for at_once in name.split("+"):
                        os.kill(pid, signal.Signals[at_once])
        if _ends(script, record.get("kill_seconds", _SECONDS_BETWEEN_SIGNALS)):
            break
    return ending


def _ends(script, seconds):
    with suppress(subprocess.TimeoutExpired):
        script.wait(seconds)
    return script.returncode is not None


def _clear():
    """Kills what the script has left behind, as a node's epilogue does, and returns those command lines."""
    deadline, leftovers = time.monotonic() + _SECONDS_BETWEEN_SIGNALS, []
    while found := _descendants():
        for pid in found if time.monotonic() > deadline else ():
            with suppress(OSError):
                leftovers.append(Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " "))
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
    return leftovers


def _descendants():
    """The process group and the session of each, parents first."""
    children = {}
    for stat in (Path("/proc", name, "stat") for name in os.listdir("/proc") if name.isdecimal()):
        with suppress(OSError):
            state, parent, group, session = stat.read_bytes().rpartition(b")")[2].split()[:4]
            if state != b"Z":
                children.setdefault(int(parent), {})[int(stat.parent.name)] = (int(group), int(session))
    found, parents = {}, [os.getpid()]
    while parents:
        own = {pid: ids for pid, ids in children.get(parents.pop(), {}).items() if not _is_a_runner(pid)}
        found |= own
        parents += own
    return found


def _is_a_runner(pid):
    """A job that this one has submitted descends from it, and is not its own."""
    with suppress(OSError):
        return b"\0tests.support.standins.runner\0" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False


if __name__ == "__main__":
    main(Job(sys.argv[1]))
