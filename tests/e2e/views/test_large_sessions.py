"""Real runs keep a summary if they are large, and pay nothing for it if they are small."""

import os
from pathlib import Path

from ensemble import Executor
from ensemble.session.directory import Session
from ensemble.summary import FEWEST_TASKS, store
from ensemble.views.observer import Observer
from tests.support import product
from tests.support.states import everything
from tests.support.waiting import wait_for


def test_the_job_keeps_a_summary_while_it_runs_and_leaves_one_of_its_end():
    with Executor(cpus=2) as pool:
        assert sum(pool.map(abs, range(FEWEST_TASKS))) == sum(range(FEWEST_TASKS))
        (directory,) = Path("sessions").absolute().iterdir()
        wait_for(
            lambda: (stored := store.open_latest(directory)) and stored.counts["DONE"] == FEWEST_TASKS,
            "a summary of all calls",
        )
        assert "RUNNING: 20,000 of 20,000 tasks done" in product.ensemble("status").stdout
    assert (directory / "jobs/1/finished").exists()
    wait_for(lambda: not product.processes(), "the end of the job's processes")
    assert everything(store.open_latest(directory)) == everything(Observer(Session(directory)).state)


def test_a_small_run_neither_writes_a_summary_nor_imports_its_code():
    file = product.write({"tasks": [{"command": "/bin/true"}]})
    imports = product.ensemble("run", file, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "ensemble.session.ownership" in imports and "ensemble.summary.store" not in imports
    assert not list(Path("sessions").glob("*/summary"))
