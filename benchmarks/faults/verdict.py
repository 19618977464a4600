"""Holds the journal of a disturbed run against what its tasks have logged themselves."""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

from ensemble.journal import records
from ensemble.journal.reader import JournalReader
from faults.places import Place


def violations(place: Place, session: dict[str, Any]) -> dict[str, int]:
    """Returns how often each guarantee was broken. `session` is what `inspect --json` says."""
    directory = Path(session["directory"])
    log = [(event, uid, int(n)) for event, uid, n in map(str.split, place.log.read_text().splitlines())]
    starts = Counter(uid for event, uid, _ in log if event == "start")
    ended = {(uid, attempt) for event, uid, attempt in log if event == "end"}
    attempts: Counter[str] = Counter()
    answers: Counter[tuple[str, int]] = Counter()
    done: dict[str, int] = {}
    causeless = 0
    for record in JournalReader(directory).read():
        match record:
            case records.TaskStarted():
                attempts[record.uid] += 1
            case records.TaskEnded(state="DONE"):
                done.setdefault(record.uid, attempts[record.uid])
            case records.TaskEnded() | records.TaskRetried():
                causeless += record.end.cause is None
            case records.RequestAnswered():
                answers[record.sender, record.number] += 1
    causeless += sum(job["state"] != "DONE" and not job["cause"] for job in session["jobs"])
    print(
        f"{starts.total():,} starts of {len(session['tasks']):,} tasks, in {len(session['jobs'])} jobs, "
        f"with {len(answers)} requests"
    )
    return {
        "tasks not done": sum(task["state"] != "DONE" for task in session["tasks"]),
        "recorded as done without having ended": sum(pair not in ended for pair in done.items()),
        "started again after being recorded as done": sum(
            event == "start" and attempt > done.get(uid, sys.maxsize) for event, uid, attempt in log
        ),
        "started without a record": sum(number > attempts[uid] for uid, number in starts.items()),
        "attempts beside their replacement": sum(event == "twice" for event, _, _ in log),
        "requests answered twice": sum(number > 1 for number in answers.values()),
        "requests not answered": len(list(directory.glob("inbox/[!.]*"))),
        "failures without a cause": causeless,
        "processes left": len(place.processes()),
        "jobs left": len(place.jobs()),
        "tracebacks": sum(
            file.read_text().count("Traceback")
            for file in (place.output, *directory.glob("pilot.log"), *directory.glob("jobs/*/pilot.log"))
        ),
    }
