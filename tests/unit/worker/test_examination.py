"""Checks that an examination ends, whatever becomes of its helper, and that it waits for late files."""

import os
import select
import threading
from pathlib import Path

import pytest

from ensemble.worker import examination, output_search
from ensemble.worker.examination import Examiner
from ensemble.worker.file_calls import FileCalls
from ensemble.worker.helpers import Helpers

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def examine(creates=(), pattern="(!)", patience=0, hurried=False):
    """Returns the findings, with real helpers."""
    Path("out").write_text("a" * 60 + "!")
    helpers = Helpers(poll := select.poll(), print)
    calls, ended = FileCalls(helpers), {"id": 1}
    order = {
        "directory": ".",
        "creates": creates,
        "rules": [("x", "", pattern)],
        "digest": "d",
        "stdout": "out",
    }
    Examiner(calls).begin(order | {"patience": patience}, ended, lambda: None, hurried)
    while "findings" not in ended:
        calls.step()
        for descriptor, _ in poll.poll(10):
            helpers.on_readable(descriptor)
    helpers.dismiss(idle_seconds=0)
    return ended["findings"]


def test_a_pattern_that_ignores_signals_kills_only_its_helper(monkeypatch):
    monkeypatch.setattr(output_search, "BLOCK_SECONDS", 0.02)
    monkeypatch.setattr(output_search, "_give_up", lambda *_: None)
    findings = examine(["out"], "(a+)+$")
    assert (findings["digest"], "missing" in findings, "unseen" in findings) == ("", False, False)
    assert "cut short" in dict(findings["notes"])["x"]


def test_files_that_cannot_be_looked_at_do_not_count_as_created(monkeypatch):
    monkeypatch.setattr(examination, "_HURRIED_SECONDS", 0.05)
    monkeypatch.setattr(examination, "_exists", lambda path: threading.Event().wait())
    assert examine(["out"], hurried=True)["unseen"]


def test_a_file_of_another_node_is_awaited(monkeypatch):
    monkeypatch.setattr(examination.time, "sleep", lambda _: Path("late").touch())
    assert examine(["late"])["missing"] == ["late"]
    assert examine(["late"], patience=60)["values"] == [("x", "!")]


def test_results_wait_for_room_under_the_limit_on_processes(monkeypatch):
    real, refusals = os.fork, [BlockingIOError(), BlockingIOError()]

    def fork():
        if refusals:
            raise refusals.pop()
        return real()

    monkeypatch.setattr(os, "fork", fork)
    assert examine()["values"] == [("x", "!")]
