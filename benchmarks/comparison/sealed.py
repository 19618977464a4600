"""Times a command in namespaces of its own, where it has only loopback and nothing outlives it.

The peers listen on all addresses, and EnTK signals its whole process group when its pilot fails.
Its bootstrap script also tries to ping a public time server, whatever the settings say.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Timing(NamedTuple):
    status: int
    seconds: float
    forks: int
    """Processes and threads that the whole machine started meanwhile."""


def seal(argv: Sequence[str], result: Path) -> list[str]:
    """The command line that runs `argv` sealed, and leaves its `Timing` in `result`."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    namespaces = ["--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    # -I keeps this directory, whose modules are named after the peers, off the import path.
    return ["unshare", *user, *namespaces, sys.executable, "-I", __file__, str(result), *argv]


def read_timing(result: Path) -> Timing | None:
    """None if the command was never started."""
    return Timing(*json.loads(result.read_text())) if result.exists() else None


def plain_environment(directory: Path) -> Mapping[str, str]:
    """The same few variables for everyone: none of the caller's batch job, settings or home."""
    kept = {name: os.environ[name] for name in ("PATH", "USER", "LD_LIBRARY_PATH") if name in os.environ}
    return kept | {"HOME": str(directory), "TMPDIR": str(directory), "LANG": "C.UTF-8"}


def _forks() -> int:
    lines = Path("/proc/stat").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("processes "))


def _be_init(result: str, *argv: str) -> None:
    """The clock runs in here, so that making the namespaces is charged to nobody."""
    # Without a second address, getaddrinfo's AI_ADDRCONFIG finds no IPv4 at all.
    for setting in ("link set lo up", "addr add 127.0.0.2/8 dev lo"):
        search = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
        subprocess.run(["ip", *setting.split()], env=search, check=True)
    forks, start = _forks(), time.perf_counter()
    command = subprocess.Popen(argv, stdin=subprocess.DEVNULL, start_new_session=True)
    while (ended := os.wait())[0] != command.pid:
        pass  # Orphans come to process 1, and a peer may be waiting for them to vanish.
    timing = Timing(os.waitstatus_to_exitcode(ended[1]), time.perf_counter() - start, _forks() - forks)
    Path(result).write_text(json.dumps(timing))


if __name__ == "__main__":
    _be_init(*sys.argv[1:])
