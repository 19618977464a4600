"""Exported profiles, as radical.utils reads them."""

import json
import os
import sys
from importlib import metadata
from pathlib import Path

import pytest

from tests.support import product
from tests.support.needs import unavailable
from tests.support.product import ensemble

# In a process of its own, since the import replaces `os.fork`.
READER = """
import glob, json, sys
import radical.utils as ru

profiles = ru.read_profiles(glob.glob(sys.argv[1] + "/*.prof"), sid="the.session")
rows = ru.clean_profile(ru.combine_profiles(profiles)[0], "the.session", ["DONE", "FAILED", "CANCELED"], "CANCELED")
fields = {"time": ru.TIME, "event": ru.EVENT, "uid": ru.UID, "state": ru.STATE, "msg": ru.MSG, "type": ru.ENTITY}
json.dump([{name: row[index] for name, index in fields.items()} for row in rows], sys.stdout)
"""
START = ["AGENT_SCHEDULING", "schedule_ok", "AGENT_EXECUTING_PENDING", "AGENT_EXECUTING", "task_run_start"]
RUN = [*START, "task_run_stop", "unschedule_stop"]


@pytest.fixture
def exported():
    try:
        metadata.version("radical.utils")
    except metadata.PackageNotFoundError:
        unavailable("needs the Python package radical.utils")

    def export():
        ensemble("export", "last", "--radical", "out/profiles")
        quiet = {"RADICAL_UTILS_NTPHOST": "", "RADICAL_BASE": str(Path.cwd())}
        reader = product.start(sys.executable, "-c", READER, "out/profiles", env=os.environ | quiet)
        entities = {}
        for row in json.loads(product.finish(reader).stdout):
            entities.setdefault(row["uid"], []).append(row)
        return entities

    return export


def story(rows):
    return [row["state"] or row["event"] for row in rows if row["event"] != "path"]


def when(rows, event):
    return next(row["time"] for row in rows if row["event"] == event)


def test_a_resumed_session_has_an_entity_for_each_job_and_each_attempt(exported):
    Path("input").write_text("x")
    staged = {"upload_input_data": ["input"], "copy_output_data": ["input > $SHARED/kept"]}
    first = [
        {"name": 'a, "b" ü', "command": "sleep 0.1", **staged},
        {"name": "flaky", "command": "test $ENSEMBLE_ATTEMPT = 3", "retries": 1, "retry_pause": 0},
    ]
    stages = [{"name": "one", "tasks": first}, {"name": "two", "tasks": [{"name": "z", "command": "true"}]}]
    product.run({"pipelines": [{"name": "p", "stages": stages}]}, status=1)
    entities = exported()
    assert story(entities["task.000002"]) == ["NEW", "CANCELED"]
    assert story(entities["pipeline.0000"]) == ["DESCRIBED", "SCHEDULING", "FAILED"]

    ensemble("resume", "last", "--retry-failed")
    entities = exported()

    pilot = ["NEW", "PMGR_ACTIVE_PENDING", "bootstrap_0_start", "hostname", "bootstrap_0_ok", "PMGR_ACTIVE"]
    assert {uid: story(rows) for uid, rows in entities.items() if uid != "the.session"} == {
        "pilot.0000": [*pilot, "bootstrap_0_stop", "DONE"],
        "pilot.0001": [*pilot, "bootstrap_0_stop", "DONE"],
        "pipeline.0000": ["DESCRIBED", "SCHEDULING", "DONE"],
        "stage.0000": ["SCHEDULED", "DONE"],
        "stage.0001": ["SCHEDULED", "DONE"],
        "task.000000": ["NEW", "AGENT_STAGING_INPUT", *RUN, "AGENT_STAGING_OUTPUT", "DONE"],
        "task.000001.attempt.1": ["NEW", *RUN, "FAILED"],
        "task.000001.attempt.2": ["NEW", *RUN, "FAILED"],
        "task.000001": ["NEW", *RUN, "DONE"],
        "task.000002": ["NEW", *RUN, "DONE"],
    }
    assert entities["task.000000"][0]["msg"] == 'p/one/a; "b" ü'
    assert entities["task.000001.attempt.1"][-1]["msg"] == "exit"
    assert min(row["time"] for rows in entities.values() for row in rows) == 0
    task, rows = product.tasks()["z"], entities["task.000002"]
    took = when(rows, "task_run_stop") - when(rows, "task_run_start")
    assert took == pytest.approx(task["ended"] - task["started"], abs=1e-5)


def test_a_scripts_own_uids_keep_their_type_and_a_bad_directory_is_refused(exported):
    product.script(
        """
        from ensemble import AppManager, Pipeline, Stage, Task

        pipeline, stage, manager = Pipeline(), Stage(), AppManager()
        stage.add_tasks([Task(uid=uid, executable="true") for uid in ("md", "task.md", "pilot.0000")])
        pipeline.add_stages(stage)
        manager.workflow = [pipeline]
        manager.run()
        """
    )
    tasks = [story(rows) for rows in exported().values() if rows[0]["type"] == "task"]
    assert tasks == 3 * [["NEW", *RUN, "DONE"]]
    assert "Choose another directory" in ensemble("export", "last", "--radical", "script.py", status=2).stderr
