"""Ensemble, as a user runs it: `ensemble run` on a YAML file, with default settings."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from comparison.contender import Contender, Failure, expect, output_of
from comparison.work import Work

ENSEMBLE = (sys.executable, "-m", "ensemble")


def run_command(directory: Path, resource: Mapping[str, Any], work: Work, **fields: Any) -> list[str]:
    """Writes the YAML file. `fields` are further fields of every task."""
    task = {"command": work.program, **fields} | ({} if work.files else {"sandbox": False})
    if work.chain:
        body = {"stages": [{"tasks": [dict(task)]} for _ in range(work.tasks)]}
    elif work.tasks == 1:
        body = {"tasks": [task]}
    else:
        body = {"tasks": [{"name": "t{{n}}", "sweep": {"n": {"from": 1, "to": work.tasks}}, **task}]}
    file = directory / "run.yaml"
    file.write_text(yaml.safe_dump({"resource": dict(resource), **body}))
    return [*ENSEMBLE, "run", str(file)]


def finished_tasks(work: Work, directory: Path) -> list[dict[str, Any]]:
    """What `inspect` says about the tasks of the run in `directory`, all of which must have succeeded."""
    sessions = list(directory.glob("sessions/*/session.json"))
    if not sessions:
        raise Failure("no session was made")
    session = sessions[0].parent
    tasks: list[dict[str, Any]] = json.loads(output_of(*ENSEMBLE, "inspect", session, "--json"))["tasks"]
    expect("tasks done", sum(task["state"] == "DONE" for task in tasks), work.tasks)
    files = sum(1 for pattern in ("*.out", "*.err") for _ in session.glob(f"sandbox/*/{pattern}"))
    expect("output files", files, 2 * work.tasks if work.files else 0)
    return tasks


class Ensemble(Contender):
    name = "ensemble"

    def prepare(self, environments: Path) -> str:
        return output_of(*ENSEMBLE, "--version").split()[-1]

    def command(self, work: Work, setup: str, directory: Path) -> list[str]:
        return run_command(directory, {"resource": "local.localhost", "cpus": work.slots}, work)

    def check(self, work: Work, directory: Path) -> None:
        finished_tasks(work, directory)
