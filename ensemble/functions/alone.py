"""Runs one call in a process of its own, as a rank under the task's wrapper."""

import contextlib
import json
import os
import time

from .calling import Caller
from .results import result_file
from .store import write_whole

_RENDEZVOUS_SECONDS = 60
# The exception may only be the echo of another rank's death, whose report is to come first.
_YIELD_SECONDS = 0.5


def main(session: str) -> int:
    variables = os.environ
    context, function, rest = variables.pop("ENSEMBLE_CALL").split(" ", 2)
    arguments, _, in_sandbox = rest.rpartition(" ")
    names = json.loads(variables.pop("ENSEMBLE_NAMES"))
    facts = {fact: variables.get(own[0], "") for fact, own in names.items()}
    report, rank = variables.pop("ENSEMBLE_CALL_REPORT"), int(facts["rank"])
    result = result_file(os.path.dirname(report), facts["uid"], rank)
    node, pid = facts["node"], os.getpid()
    with contextlib.suppress(FileNotFoundError):
        os.unlink(result)  # An earlier attempt may have left it.
    if "MASTER_PORT" in variables and "MASTER_ADDR" not in variables:
        _find_rank_0(report)
    outcome = Caller(session, facts["shared"]).call(
        context, function, arguments, os.getcwd() if in_sandbox else ""
    )
    if os.getpid() != pid:
        os._exit(0)  # The function has forked, and the child has returned too.
    write_whole(result, outcome.packed.encode())
    if not outcome.problem:
        return 0
    if facts["ranks"] != "1":
        time.sleep(_YIELD_SECONDS)
    with contextlib.suppress(OSError), open(report, "a", errors="backslashreplace") as stream:
        stream.write(f"raised\t{rank}\t{node}\t1\t{outcome.problem}\n")
    # An orderly exit would wait in MPI_Finalize for ranks that wait for this one.
    os._exit(1)


def _find_rank_0(report: str) -> None:
    """Sets `MASTER_ADDR` to the node of rank 0.

    Where the launcher picks the nodes, each rank's wrapper has reported its own.
    """
    deadline, pause = time.monotonic() + _RENDEZVOUS_SECONDS, 0.02
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), open(report, errors="replace") as stream:
            for line in stream:
                if line.startswith("placed\t0\t") and line.endswith("\n"):
                    os.environ["MASTER_ADDR"] = line.split("\t")[2]
                    return
        time.sleep(pause := min(2 * pause, 2))
