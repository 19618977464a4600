"""Kills clients, pilots and ranks at random moments, resumes each time, and checks the guarantees.

python benchmarks/chaos.py [--tasks 2000] [--kills 100] [--seed 1]
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil

ENSEMBLE = (sys.executable, "-m", "ensemble")
# The lock is held for as long as any process of the attempt lives, so a second attempt beside it would show.
TASK = """\
exec 9>>"$SHARED/$RP_TASK_ID.lock"
flock -n 9 || echo "twice $RP_TASK_ID $ENSEMBLE_ATTEMPT" >>"$SHARED/log"
echo "start $RP_TASK_ID $ENSEMBLE_ATTEMPT" >>"$SHARED/log"
(setsid sleep 600 &)
sleep 0.$((RANDOM % 4 + 3))
echo "end $RP_TASK_ID $ENSEMBLE_ATTEMPT" >>"$SHARED/log"
"""
VICTIMS = ("client", "pilot", "client and pilot", "rank", "rank", "everything")


def processes(directory: Path) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            texts = [*process.cmdline(), process.environ().get("ENSEMBLE_SHARED", "")]
            if process.status() != psutil.STATUS_ZOMBIE and any(f"{directory}/sessions/" in t for t in texts):
                found.append(process)
    return found


def kill(victim: str, client: subprocess.Popen[bytes], directory: Path, dice: random.Random) -> bool:
    """False if there was no such process at this moment."""
    chosen, ranks = [], []
    for process in processes(directory):
        with contextlib.suppress(psutil.Error):
            is_task = "ENSEMBLE_RANK" in process.environ() or any(
                w.endswith(".rank.sh") for w in process.cmdline()
            )
            if is_task and process.cmdline()[-1:] != ["600"]:
                ranks.append(process)
            elif not is_task and (
                victim == "everything" or ("pilot" in victim and "pilot" in process.cmdline())
            ):
                chosen.append(process)
    if victim == "rank" and ranks:
        chosen.append(dice.choice(ranks))
    if victim == "everything" or "client" in victim:
        chosen.append(psutil.Process(client.pid))
    for process in chosen:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return bool(chosen)


def faults(directory: Path, session: dict[str, Any], tasks: int) -> dict[str, int]:
    root = Path(session["directory"])
    log = [line.split() for line in (root / "sandbox/log").read_text().splitlines()]
    starts = Counter(uid for event, uid, _ in log if event == "start")
    ended = {(uid, int(attempt)) for event, uid, attempt in log if event == "end"}
    attempts: Counter[str] = Counter()
    done: dict[str, int] = {}
    causeless = 0
    for record in map(json.loads, (root / "journal.jsonl").read_text().splitlines()):
        if record["record"] == "TaskStarted":
            attempts[record["uid"]] += 1
        elif record["record"] == "TaskEnded" and record["state"] == "DONE":
            done.setdefault(record["uid"], attempts[record["uid"]])
        elif record["record"] in ("TaskEnded", "TaskRetried"):
            causeless += not record.get("cause", {}).get("message")
        elif record["record"] == "SessionEnded" and record["state"] != "DONE":
            causeless += not record.get("cause") and len(done) == tasks
    print(
        f"{starts.total():,} starts of {tasks:,} tasks, by {len(list(root.glob('epochs/*/job.json')))} pilots"
    )
    return {
        "tasks not done": tasks - sum(task["state"] == "DONE" for task in session["tasks"]),
        "recorded as done without having ended": sum(pair not in ended for pair in done.items()),
        "started again after being recorded as done": sum(
            event == "start" and int(attempt) > done.get(uid, sys.maxsize) for event, uid, attempt in log
        ),
        "started without a record": sum(number > attempts[uid] for uid, number in starts.items()),
        "attempts beside their replacement": sum(event == "twice" for event, _, _ in log),
        "failures without a cause": causeless,
        "processes left": len(processes(directory)),
    }


def run(directory: Path, tasks: int, kills: int, dice: random.Random) -> dict[str, int]:
    os.chdir(directory)
    os.environ["ENSEMBLE_SESSIONS"] = str(directory / "sessions")
    stage = {"tasks": [{"sweep": {"t": list(range(5))}, "command": TASK}]}
    document = {
        "resource": {"resource": "local.localhost", "cpus": 4},
        "pipelines": [{"sweep": {"p": list(range(tasks // 10))}, "stages": [stage, stage]}],
    }
    Path("chaos.yaml").write_text(json.dumps(document))

    with Path("clients.log").open("ab") as output:

        def start() -> subprocess.Popen[bytes]:
            exists = any(directory.glob("sessions/*/session.json"))
            # A pilot that has outlived its client is only followed, which --retry-failed would refuse.
            retry = ["--retry-failed"] if dice.random() < 0.5 else []
            words = ("resume", "last", *retry) if exists else ("run", "chaos.yaml")
            return subprocess.Popen((*ENSEMBLE, *words), stdout=output, stderr=output)

        client, killed = start(), Counter[str]()
        while killed.total() < kills:
            time.sleep(dice.uniform(0, 2.5))
            if (status := client.poll()) == 0:
                break
            if status is not None:
                client = start()
            elif kill(victim := dice.choice(VICTIMS), client, directory, dice):
                killed[victim] += 1
        print(
            f"{killed.total()} kills: " + ", ".join(f"{number} {victim}" for victim, number in killed.items())
        )
        for _ in range(20):
            if client.wait() == 0:
                break
            client = start()
    session = json.loads(subprocess.check_output((*ENSEMBLE, "inspect", "last", "--json")))
    return faults(directory, session, tasks // 10 * 10) | {
        "tracebacks": Path("clients.log").read_text().count("Traceback"),
        "kills not made": kills - killed.total(),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    directory = Path(tempfile.mkdtemp(prefix="chaos-")).resolve()
    found = run(directory, options.tasks, options.kills, random.Random(options.seed))
    for what, number in found.items():
        print(f"{number:6} {what}")
    print(f"The session is in {directory}.")
    return int(any(found.values()))


if __name__ == "__main__":
    sys.exit(main())
