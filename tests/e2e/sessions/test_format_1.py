"""Sessions of format 1: stored ones, and live ones that the release which wrote that format has started."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ensemble.journal.disk import Disk
from ensemble.journal.records import FORMAT, Notice
from ensemble.session.directory import Session
from ensemble.session.host import Host
from ensemble.session.ownership import SessionJournal
from tests.support import journals, product
from tests.support.injected_failures import here, pid_in
from tests.support.resources import SLURM
from tests.support.waiting import until, wait_for

RELEASE = "0155f47"
STORED = sorted((product.ROOT / "tests/stored").glob("format-*"))


@pytest.fixture(scope="module")
def released_code(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    packages = ("ensemble", "launch_methods", "resource_configs")
    archive = subprocess.run(
        ["git", "archive", RELEASE, *packages], cwd=product.ROOT, capture_output=True, check=False
    )
    if archive.returncode:
        pytest.skip(f"needs a git checkout with the commit {RELEASE}")
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
    return directory


@pytest.fixture
def released(released_code):
    """Runs a command of that release."""

    def run(*arguments, status=0):
        return product.ensemble(
            *arguments, status=status, env=os.environ | {"PYTHONPATH": str(released_code)}
        )

    return run


def two_stages(**resource):
    first = {"name": "a", "command": f"echo a >>{here('log')}"}
    second = {"name": "b", "command": f"echo $$ >{here('held')}; {until('go')}"}
    stages = [{"tasks": [first]}, {"tasks": [second, second | {"name": "c"}]}]
    return product.write(
        {"resource": SLURM | {"nodes": 1} | resource, "stages": stages, "max_allocations": 2}
    )


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_no_view_changes_a_stored_session(stored):
    session = shutil.copytree(stored / "session", "session")
    before = journals.files(session)
    for command in ("status", "inspect", "report", "cancel"):
        product.ensemble(command, session, status=None)
    assert Path("session.html").stat().st_size and journals.files(session) == before


class Killed(BaseException):
    pass


class DyingDisk(Disk):
    """Does nothing any more from the so-manyth call on."""

    def __init__(self, calls):
        self.calls = calls

    def __getattribute__(self, name):
        if name in ("create", "write", "sync", "rename", "remove", "make_directory"):
            self.calls -= 1
            if self.calls < 0:
                raise Killed
        return super().__getattribute__(name)


def test_a_migration_that_is_killed_at_any_point_loses_nothing(monkeypatch):
    monkeypatch.setattr("ensemble.session.snapshot.write", lambda archive: None)
    original = product.ROOT / "tests/stored/format-1/session"
    before = journals.records(original)
    for calls in itertools.count():
        directory = shutil.copytree(original, Path(str(calls)).absolute())
        (host := Host()).disk = DyingDisk(calls)
        try:
            SessionJournal(Session(directory, host)).commit(lambda: [Notice(1, "first")])
        except Killed:
            assert journals.records(directory) == before
        else:
            break
        SessionJournal(Session(directory)).commit(lambda: [Notice(2, "second")])
        assert journals.records(directory) == [*before, Notice(2, "second")]
        assert Session(directory).config().format == FORMAT
        assert (directory / "journal.jsonl").read_bytes() == (original / "journal.jsonl").read_bytes()
    assert calls > 15


def test_a_job_that_the_release_has_queued_is_watched_canceled_and_resumed(slurm, released):
    released("run", two_stages(batch_options=["--hold"]), "--detach")
    session = product.inspect()
    assert (session["state"], [job["id"] for job in session["jobs"]]) == ("QUEUED", slurm.jobs())
    product.ensemble("cancel", "last")
    assert (product.inspect()["state"], slurm.jobs()) == ("CANCELED", [])
    assert "a newer Ensemble wrote this" in released("inspect", "last", status=2).stderr
    Path("go").touch()
    product.ensemble("resume", "last", "--update", two_stages())


def test_a_job_that_the_release_runs_is_watched_canceled_and_resumed(slurm, released):
    released("run", two_stages(), "--detach")
    pid_in("held")
    copy = shutil.copytree(product.inspect()["directory"], "copy", ignore=shutil.ignore_patterns(".*"))
    assert "is a copy of" in product.ensemble("cancel", copy, status=2).stderr
    assert "an earlier release" in product.ensemble("submit", "last", "true", status=2).stderr
    product.ensemble("cancel", "last", "c")
    wait_for(lambda: product.tasks()["c"]["state"] == "CANCELED", "the task to be canceled")
    assert product.tasks()["b"]["state"] == "RUNNING"
    assert "the user ran `ensemble cancel`" in product.ensemble("cancel", "last").stdout
    Path("go").touch()
    product.ensemble("resume", "last", "--retry-failed")
    assert Path("log").read_text() == "a\n"


def test_a_job_of_the_release_that_dies_is_followed_by_one_of_today(slurm, released):
    released("run", two_stages(), "--detach")
    pid_in("held")
    client = product.start(*product.COMMAND, "resume", "last")
    assert "still running" in client.stderr.readline()
    product.pilot().kill()
    Path("go").touch()
    product.finish(client)
    assert [job["state"] for job in product.inspect()["jobs"]] == ["FAILED", "DONE"]
    assert Path("log").read_text() == "a\n"


def test_a_moved_session_of_the_release_is_staged_again_as_if_for_the_first_time(released):
    for name in ("case1/deck", "case1/wrong", "tables/t"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("bad\n")
    task = {
        "name": "t",
        "upload_input_data": ["case1 > input"],
        "link_input_data": ["$SHARED/data > linked"],
        "command": "mkdir -p out; cat input/* linked/* >out/all; ! grep bad out/all",
        "download_output_data": ["out > results"],
    }
    outside = {"name": "outside", "command": "echo old", "sandbox": str(here("box"))}
    released("run", product.write({"shared_data": "tables > data", "tasks": [task, outside]}), status=1)
    Path("case1/wrong").unlink()
    for name in ("case1/deck", "tables/t"):
        Path(name).write_text("good\n")
    Path(product.inspect()["directory"]).rename("moved")
    product.ensemble("resume", "moved", "--retry-failed")
    assert Path("results/all").read_text() == "good\ngood\n"
    assert product.output(product.tasks("moved")["outside"]) == "old\n"


def test_a_script_goes_on_incrementally_in_a_session_of_the_release(released_code):
    script = """
        import sys
        from ensemble import AppManager, Pipeline, Stage, Task

        manager = AppManager(autoterminate=False, incremental=True)
        calls = [Task(name=word, function=lambda x: 2 * x, args=(word,)) for word in sys.argv[1:]]
        for batch in (calls[:1], calls[1:]):
            manager.workflow = [Pipeline(stages=Stage(tasks=batch))]
            manager.run()
        print([call.result for call in calls])
    """
    command = (sys.executable, product.write(script, "script.py"), "a", "b")
    product.finish(product.start(*command, env=os.environ | {"PYTHONPATH": str(released_code)}))
    done = product.finish(product.start(*command, "c"))
    assert "['aa', 'bb', 'cc']" in done.stdout and "kept no digest" in done.stderr
    found = product.inspect()
    assert len(found["tasks"]) == 3 and not found["replaced"]
