"""Drives the product as a user does: through its command line and scripts, in processes of their own."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from tests.support.waiting import wait_for

ROOT = Path(__file__).parent.parent.parent
COMMAND = (sys.executable, "-m", "ensemble")


def start(*argv, **options):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(
        [str(word) for word in argv],
        text=True,
        start_new_session=True,
        preexec_fn=as_in_a_terminal,  # noqa: PLW1509
        **(pipes | options),
    )


def finish(process, status=0):
    """`status` None accepts any."""
    try:
        stdout, stderr = process.communicate(timeout=150)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        raise
    assert status in (None, process.returncode), f"exit status {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def ensemble(*arguments, status=0, **options):
    done = finish(start(*COMMAND, *arguments, **options), status)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def write(document, name="run.yaml"):
    text = (
        textwrap.dedent(document) if isinstance(document, str) else yaml.safe_dump(document, sort_keys=False)
    )
    Path(name).write_text(text)
    return name


def run(document, *options, status=0):
    return ensemble("run", write(document), *options, status=status)


def script(text, status=0):
    return finish(start(sys.executable, write(text, "script.py")), status)


def inspect(session="last"):
    return json.loads(ensemble("inspect", session, "--json").stdout)


def tasks(session="last"):
    """By name; or by path, where names repeat."""
    found = inspect(session)["tasks"]
    by_name = {task["path"].rpartition("/")[2]: task for task in found}
    return by_name if len(by_name) == len(found) else {task["path"]: task for task in found}


def output(task):
    return Path(task["stdout"]).read_text()


def wait_for_file(name):
    """One that a task writes into the test's directory."""
    return wait_for(lambda: Path(name).exists() and Path(name).read_text(), f"the file {name}")


def pilot():
    for process in processes():
        with suppress(psutil.NoSuchProcess):
            if "pilot" in process.cmdline():
                return process
    raise AssertionError("no pilot runs")


def processes():
    """All that runs for this test's sessions."""
    here, found = str(Path.cwd()), []
    for process in psutil.process_iter():
        try:
            texts = [*process.cmdline(), process.environ().get("ENSEMBLE_SANDBOX", "")]
            if any(text.endswith("/pilot/preload.py") for text in texts):
                texts.append(process.cwd() + "/")  # It was started before its session had a name.
            if process.status() != psutil.STATUS_ZOMBIE and any(
                f"{here}/sessions/" in text for text in texts
            ):
                found.append(process)
        except psutil.Error:
            continue
    return found
