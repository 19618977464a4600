"""Disturbs a run at random moments, resumes it whenever it has stopped, and checks the guarantees.

On this computer the faults are kills and canceled tasks. With --bed, which needs root, Slurm, bindfs and cgroup v1, the
run is on the Slurm test bed, where each host has a cache that lags, and jobs are canceled and nodes crash too.
With --pools it has several jobs at once there, which are also preempted.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from comparison.bed import run_sealed
from comparison.ours import ENSEMBLE
from faults.places import Bed, BedWithPools, Place
from faults.verdict import violations

# The log and the locks are outside the caches. A lock is held for as long as any process of the attempt lives, so a
# second attempt beside it would show. Every other attempt exits with 0 when it is cut off, as one that saves would.
TASK = """\
exec 9>>"$TRUTH/$RP_TASK_ID.lock"
flock -n 9 || echo "twice $RP_TASK_ID $ENSEMBLE_ATTEMPT" >>"$TRUTH/log"
echo "start $RP_TASK_ID $ENSEMBLE_ATTEMPT" >>"$TRUTH/log"
((RANDOM % 2)) || trap 'exit 0' TERM
(setsid sleep 600 &)
sleep 0.$((RANDOM % 4 + 3)) || exit
echo "end $RP_TASK_ID $ENSEMBLE_ATTEMPT" >>"$TRUTH/log"
"""
LONGEST_STANDSTILL = 300


def describe(place: Place, tasks: int) -> None:
    document = place.workflow({"command": TASK, "environment": {"TRUTH": str(place.truth)}}, tasks)
    (place.work / "chaos.yaml").write_text(json.dumps(document))


def run(place: Place, options: argparse.Namespace) -> int:
    dice, made = random.Random(options.seed), Counter[str]()
    describe(place, options.tasks)
    if place.start("plan", "chaos.yaml").wait():
        sys.exit(place.output.read_text())

    def start_client() -> subprocess.Popen[bytes]:
        if not any(place.work.glob("sessions/*/session.json")):
            return place.start("run", "chaos.yaml")
        # A pilot that has outlived its client is only followed, which --retry-failed would refuse.
        return place.start("resume", "last", *(["--retry-failed"] if dice.random() < 0.5 else []))

    client, progress, progressed = start_client(), 0, time.monotonic()
    while (status := client.poll()) != 0 and time.monotonic() < progressed + LONGEST_STANDSTILL:
        if status is not None and place.wants_client(dice):
            client = start_client()
        time.sleep(dice.uniform(0, place.longest_pause))
        place.repair()
        if place.log.stat().st_size > progress:
            progress, progressed = place.log.stat().st_size, time.monotonic()
        if made.total() < options.faults and place.inflict(fault := dice.choice(place.faults), client, dice):
            made[fault] += 1
    print(f"{made.total()} faults: " + ", ".join(f"{number} {fault}" for fault, number in made.items()))
    session = json.loads(subprocess.check_output((*ENSEMBLE, "inspect", "last", "--json"), cwd=place.work))
    found = violations(place, session) | {
        "runs that stood still": int(status != 0),
        "faults not made": options.faults - made.total(),
    }
    for what, number in found.items():
        print(f"{number:6} {what}")
    return int(any(found.values()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bed", action="store_true", help="run on the Slurm test bed")
    parser.add_argument("--pools", action="store_true", help="run there in several jobs of two pools")
    parser.add_argument("--tasks", type=int, default=2000)
    parser.add_argument("--faults", type=int, help="how many: 200, or with --pools 100")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.faults is None:
        options.faults = 100 if options.pools else 200
    if options.bed or options.pools:
        place = BedWithPools if options.pools else Bed
        return run_sealed(__file__, options.inside, lambda: run(place(options.inside), options))
    os.environ.pop("ENSEMBLE_SESSIONS", None)
    directory = Path(tempfile.mkdtemp(prefix="chaos-")).resolve()
    print(f"The run's files are in {directory}")
    return run(Place(directory), options)


if __name__ == "__main__":
    sys.exit(main())
