"""A script goes on, and exits as usual, when Ensemble's messages have nowhere to go."""

import os
import sys
from pathlib import Path

import pytest

from tests.support import product

TWO_RUNS_AND_A_POOL = """
    import os
    from ensemble import AppManager, Executor, Pipeline, Stage, Task

    here = os.getcwd()
    for command in (f"echo >{here}/began; until [ -e {here}/gone ]; do sleep 0.05; done", "false"):
        stage, pipeline, manager = Stage(), Pipeline(), AppManager()
        stage.add_tasks(Task({"executable": "bash", "arguments": ["-c", command]}))
        pipeline.add_stages(stage)
        manager.workflow, manager.outputs = [pipeline], ["never-made"]
        manager.run()
    with Executor() as pool:
        error = pool.submit(int, "x").exception()
    with open("end", "w") as file:
        file.write(type(error).__name__)
"""


@pytest.mark.parametrize("connect", [os.openpty, os.pipe])
def test_the_reader_goes_during_the_first_run(connect, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    reader, writer = connect()
    script = product.write(TWO_RUNS_AND_A_POOL, "script.py")
    client = product.start(sys.executable, script, stdout=writer, stderr=writer)
    os.close(writer)
    product.wait_for_file("began")
    assert b"Session " in os.read(reader, 4096)
    os.close(reader)
    Path("gone").touch()
    product.finish(client)
    assert Path("end").read_text() == "ValueError"


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_stderr_never_works(redirection):
    Path("gone").touch()
    script = product.write(TWO_RUNS_AND_A_POOL, "script.py")
    done = product.finish(product.start("bash", "-c", f'"$0" {script} {redirection}', sys.executable))
    assert (Path("end").read_text(), done.stdout) == ("ValueError", "")
