"""Ensemble, as a user runs it: `ensemble run` on a YAML file, with default settings."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from comparison import commits
from comparison.contender import Contender, Failure, expect, output_of
from comparison.measure import timed
from comparison.results import RELEASE
from comparison.work import Work

ENSEMBLE = (sys.executable, "-m", "ensemble")
_STATUS_SECONDS = 600


def run_command(directory: Path, resource: Mapping[str, Any], work: Work, **fields: Any) -> list[str]:
    """Writes the YAML file. `fields` are further fields of every task."""
    task = {"command": work.command, **fields} | ({} if work.files else {"sandbox": False})
    if work.pre_exec:
        task["pre_exec"] = [work.pre_exec]
    if work.detached:
        task["command"] += " {{n}}"
    if work.chain:
        body = {"stages": [{"tasks": [dict(task)]} for _ in range(work.tasks)]}
    elif work.tasks == 1:
        body = {"tasks": [task]}
    else:
        body = {"tasks": [{"name": "t{{n}}", "sweep": {"n": {"from": 1, "to": work.tasks}}, **task}]}
    file = directory / "run.yaml"
    file.write_text(yaml.safe_dump({"resource": dict(resource), **body}))
    return [*ENSEMBLE, "run", str(file), *(["--detach"] if work.detached else [])]


def session_in(directory: Path) -> Path:
    sessions = list(directory.glob("sessions/*/session.json"))
    if not sessions:
        raise Failure("no session was made")
    return sessions[0].parent


def finished_tasks(work: Work, directory: Path) -> list[dict[str, Any]]:
    """What `inspect` says about the tasks of the run in `directory`, all of which must have succeeded."""
    session = session_in(directory)
    tasks: list[dict[str, Any]] = json.loads(output_of(*ENSEMBLE, "inspect", session, "--json"))["tasks"]
    expect("tasks done", sum(task["state"] == "DONE" for task in tasks), work.tasks)
    files = sum(1 for pattern in ("*.out", "*.err") for _ in session.glob(f"sandbox/*/{pattern}"))
    expect("output files", files, 2 * work.tasks if work.files else 0)
    return tasks


def submitted_tasks(directory: Path) -> int:
    """The tasks that `status` counts in a detached run, whose pilot has ended with the run's namespace."""
    # Sealed too, since the pilot's process id would be another process's out here.
    status = [
        "sh",
        "-c",
        '"$@" >status.json',
        "sh",
        *ENSEMBLE,
        "status",
        str(session_in(directory)),
        "--json",
    ]
    timed(status, directory, {}, _STATUS_SECONDS)
    counts: dict[str, int] = json.loads((directory / "status.json").read_text())["counts"]
    return sum(counts.values())


class Ensemble(Contender):
    name = "ensemble"
    task_directories = "sessions/*/sandbox/*"

    def prepare(self, environments: Path) -> str:
        return output_of(*ENSEMBLE, "--version").split()[-1]

    def command(self, work: Work, setup: str, directory: Path) -> list[str]:
        return run_command(directory, {"resource": "local.localhost", "cpus": work.slots}, work)

    def check(self, work: Work, directory: Path) -> None:
        if work.detached:
            expect("tasks in the session", submitted_tasks(directory), work.tasks)
            return
        finished_tasks(work, directory)
        expect("redirected files", len(self.results(directory)), work.tasks if work.redirected else 0)


class Release(Ensemble):
    """Ensemble as it was at an earlier commit. The present one reads its sessions for the checks."""

    name = RELEASE

    def __init__(self, commit: str) -> None:
        self._commit = commit

    def prepare(self, environments: Path) -> str:
        self.python = str(commits.install(self._commit, environments.parent / "commits") / ".venv/bin/python")
        return self._commit

    def command(self, work: Work, setup: str, directory: Path) -> list[str]:
        return [self.python, *super().command(work, setup, directory)[1:]]
