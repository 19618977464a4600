"""PRRTE's `prte`. The DVM is a file that its address names, locked for as long as this runs."""

import fcntl
import json
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

from tests.support.standins import cluster, options


def main(argv):
    parser = options.parser("prte")
    parser.add_argument("--hostfile", required=True)
    parser.add_argument("--report-uri", required=True)
    args = parser.parse_args(argv)
    if args.command:
        parser.error("prte takes no command")
    slots = {}
    known = {name for node in cluster.job_nodes() for name in (node, node.split(".")[0])}
    for line in Path(args.hostfile).read_text().splitlines():
        if not (match := re.fullmatch(r"(\S+)(?: slots=([1-9]\d*))?", line)) or match[1] not in known:
            sys.exit(f"prte: '{line}' in the host file is not a node of this job")
        slots[match[1]] = int(match[2] or 1)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with tempfile.NamedTemporaryFile("w", prefix="prte-", dir=os.environ.get("STANDIN_TMP")) as state:
        fcntl.flock(state, fcntl.LOCK_EX)
        # As in the real one, the address comes before the DVM is ready.
        Path(args.report_uri).write_text(f"prte-standin;{state.name}\n")
        json.dump({"pid": os.getpid(), "slots": slots, "env": dict(os.environ)}, state)
        state.flush()
        print("DVM ready", flush=True)
        signal.pause()


class Dvm:
    def __init__(self, uri):
        try:
            text = Path(uri.removeprefix("file:")).read_text() if uri.startswith("file:") else uri
            self._path = Path(text.strip().partition(";")[2])
            state = json.loads(self._path.read_text())
        except (OSError, ValueError):
            state = None
        if not (state and self.is_running()):
            sys.exit("failed to initialize, likely due to no DVM being available")
        self.pid, self.slots, self.env = state["pid"], state["slots"], state["env"]

    def is_running(self):
        try:
            with self._path.open() as state:
                fcntl.flock(state, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False
