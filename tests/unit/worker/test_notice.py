"""Whose exit status still counts after the TERM that gives notice of a preemption."""

import os
import signal
import subprocess

import pytest

from ensemble.worker import process_tags, process_tree
from ensemble.worker.notice import Notice
from tests.support.waiting import wait_for

TAG = process_tags.of_job(f"test {os.getpid()}", 1) + 1


def ended_after_notice(notice):
    notice.on_signal()
    assert notice.screen([{"op": "ended", "id": TAG}]) == [], "it waits for the pilot's word"
    notice.confirm({"op": "preempted", "warn": [], "stop_seconds": 5})
    (ended,) = notice.screen([])
    return ended.keys() - {"op", "id"}


@pytest.mark.parametrize(
    ("trap", "mark"),
    [("''", "spared"), ("'trap \"\" TERM'", "interrupted")],
    ids=["ignores", "ignores_from_within_its_handler"],
)
def test_only_a_task_that_ignored_the_signal_beforehand_is_spared(trap, mark):
    variables = {process_tags.VARIABLE: str(TAG), process_tags.NODE_VARIABLE: "here"}
    argv = ["bash", "-c", f"trap {trap} TERM; echo; for ((;;)); do read -rt 0.01; (($? > 1)) || exit; done"]
    with subprocess.Popen(
        argv, env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as task:
        task.stdout.readline()
        notice, looks = Notice("here"), []
        notice.reach = "all"

        def has_looked_twice():
            looks.append(notice.pause <= 0)
            if looks[-1]:
                notice.step()
            return sum(looks) == 2

        wait_for(has_looked_twice, "two looks")
        task.send_signal(signal.SIGTERM)
        wait_for(lambda: process_tree.status(task.pid).ignores_term, "the handler")
        assert ended_after_notice(notice) == {mark}


@pytest.mark.parametrize(("has_reached_sentinel", "mark"), [(False, "spared"), (True, "interrupted")])
def test_the_sentinel_has_the_last_word_on_how_far_the_signal_went(has_reached_sentinel, mark):
    notice = Notice("here")
    notice.reach, notice.has_reached_sentinel = "first", has_reached_sentinel
    assert ended_after_notice(notice) == {mark}


def test_a_job_that_cannot_be_preempted_takes_no_signal_for_a_notice():
    notice = Notice("here")
    assert not notice.may_be([signal.SIGTERM])
    notice.reach = "first"
    assert notice.may_be([signal.SIGTERM]) and not notice.may_be([signal.SIGTERM, signal.SIGINT])
