"""Judges whether a run's processes could start: the interpreter, the workers, and launches across nodes."""

import os
import platform
import sys
import tempfile
from collections.abc import Collection, Sequence

from ensemble.client.doctor import runs
from ensemble.client.doctor.runs import TrialRun
from ensemble.exceptions import Refused
from ensemble.model.states import DONE, FAILED
from ensemble.session.tail import last_lines
from ensemble.text import count, shorten
from ensemble.views.doctor import Finding
from ensemble.workflow.resource import ResourceDescription

INTERPRETER, ON_NODES, LAUNCH = "interpreter", "node's Python", "launch"
SHARED_PYTHON = (
    "Install Ensemble into a Python that all compute nodes can run, on a file system that they share."
)
_ANOTHER_PYTHON = "Install Ensemble into another Python, and please report this."
_LOG_LINES = 6


def interpreter_here() -> Finding:
    """Runs a command and a call on this computer. It changes the environment, and leaves no session."""
    name = f"Python {platform.python_version()} ({sys.executable})"
    try:
        with tempfile.TemporaryDirectory(prefix="ensemble-doctor-") as directory:
            os.environ.update(ENSEMBLE_SESSIONS=directory, PATH=f"{os.environ.get('PATH')}:{os.defpath}")
            run = runs.run(ResourceDescription(resource="local.localhost"), runs.interpreter_stages())
            trouble = _interpreter_trouble(run)
    except (Refused, OSError) as error:
        return Finding("warn", INTERPRETER, f"not tried: {error}", "--probe tries it on a node.")
    if trouble:
        return Finding(
            "FAIL", INTERPRETER, "\n".join([f"{name} {trouble[0]}", *trouble[1:]]), _ANOTHER_PYTHON
        )
    return Finding("ok", INTERPRETER, f"{name} starts tasks and calls")


def interpreter(run: TrialRun) -> Finding:
    if trouble := _interpreter_trouble(run):
        text = "\n".join([f"in the job, {sys.executable} {trouble[0]}", *trouble[1:]])
        return Finding("FAIL", ON_NODES, text, f"Check what `setup` does to Python. {run.look()}")
    return Finding("ok", ON_NODES, "it starts tasks and calls in the job too")


def workers(run: TrialRun, nodes: Collection[str]) -> Finding | None:
    """Returns the finding if some of the job's `nodes` got no worker."""
    if not (absent := [node for node in nodes if node not in run.state.nodes]):
        return None
    said, names = launchers_words(run), shorten(", ".join(absent), 200)
    if about_python := about_the_interpreter(said.splitlines()):
        text = f"{sys.executable} does not start on {names}:\n{about_python}"
        return Finding("FAIL", ON_NODES, text, SHARED_PYTHON)
    if not said and run.state.cause:
        said = run.state.cause.message
    remedy = (
        "Try another --launch-method."
        if len(absent) == len(nodes)
        else "Tell the site; runs leave such nodes out."
    )
    return Finding("FAIL", LAUNCH, f"no worker started on {names}:\n{said}", f"{remedy} {run.look()}")


def across(run: TrialRun) -> Finding:
    tasks, nodes = run.tasks(runs.ACROSS), count(len(run.state.nodes), "node")
    if not tasks:
        return Finding("warn", LAUNCH, "one node has no launch across nodes to try", "Probe two nodes.")
    if not (failed := [task for task in tasks if task.state != DONE]):
        return Finding("ok", LAUNCH, f"{count(len(tasks), 'task')} ran across {nodes} beside the workers")
    first = min(failed, key=lambda task: task.state != FAILED)  # The others may only have been canceled.
    text = f"{len(failed)} of {count(len(tasks), 'task')} across {nodes} failed beside the workers:"
    remedy = f"Try another --launch-method. {run.look(first)}"
    return Finding("FAIL", LAUNCH, "\n".join([text, *run.failure(first)]), remedy)


def about_the_interpreter(log: Sequence[str]) -> str | None:
    """Returns the line of a log in which a shell, the loader or Python says that Python cannot start."""
    signs = (f"{sys.executable}: ", "ModuleNotFoundError", "ImportError", "Fatal Python error")
    return next((line for line in log if any(sign in line for sign in signs)), None)


def launchers_words(run: TrialRun) -> str:
    """Returns what the launcher has said to the launches across nodes, or else to that of the workers."""
    shared = str(run.session.shared)
    failed = [task for task in run.tasks(runs.ACROSS) if task.attempts and task.state != DONE]
    lines = last_lines(failed[0].stderr(shared) if failed else run.session.log, 50)
    return "\n".join([line for line in dict.fromkeys(lines) if " pilot: " not in line][-_LOG_LINES:])


def _interpreter_trouble(run: TrialRun) -> list[str]:
    for stage, what in ((runs.COMMAND, "a task"), (runs.CALL, "a Python call")):
        (task,) = run.tasks(stage)
        if task.state != DONE:
            return [f"cannot start {what}:", *run.failure(task)]
    return []
