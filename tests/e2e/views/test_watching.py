"""The views that go on: `status --watch` and `inspect --follow`."""

import json
import os
import pty
import re
import time
from pathlib import Path

from ensemble.batch.base import JobStatus
from ensemble.batch.registry import SYSTEMS
from ensemble.journal.records import JobEnded
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle
from ensemble.session import output, submission
from ensemble.views import status as view
from ensemble.views import watch
from tests.support import journals, product
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import bag, pipeline, stage, task
from tests.support.simulator.workers import Fate
from tests.support.waiting import until


def read_until(stream, text):
    seen = ""
    while text not in seen:
        seen += (line := stream.readline())
        assert line, f"it ended without {text!r}:\n{seen}"
    return seen


def test_a_real_run_is_watched_and_followed_through_a_retry():
    first = f"echo one; printf '\\033[2J\\n'; {until('go')}; exit 3"
    command = f'if [ "$ENSEMBLE_ATTEMPT" = 1 ]; then {first}; else echo two; echo oh >&2; fi'
    stages = [{"tasks": [{"name": "t", "command": command, "retries": 1}]}]
    product.run({"stages": [*stages, {"tasks": [{"name": "u", "command": "false"}]}]}, "--detach")
    try:
        watcher = product.start(*product.COMMAND, "status", "--watch", "--json")
        follower = product.start(*product.COMMAND, "inspect", "last", "t", "--follow")
        followed = read_until(follower.stdout, "[2J")
        read_until(watcher.stdout, '"RUNNING":1')
    finally:
        Path("go").touch()
    assert followed + follower.stdout.read() == "one\n\\x1b[2J\ntwo\n"
    assert "oh\n" in product.finish(follower).stderr
    last = json.loads(watcher.stdout.read().splitlines()[-1])
    product.finish(watcher, status=1)
    assert (last["state"], [each["retried"] for each in last["recent_failures"]]) == ("FAILED", [False, True])


def test_a_terminal_gets_one_picture_that_is_written_over():
    played = Simulation(bag(task("t")), began=time.time() - 10).start()
    controller, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    watcher = product.start(*product.COMMAND, "status", "--watch", stdout=terminal, env=environment)
    shown = b""
    while b"1 running" not in shown:
        shown += os.read(controller, 4096)
    played.run()
    while b"Next:" not in shown:
        shown += os.read(controller, 4096)
    product.finish(watcher)
    os.close(terminal)
    os.close(controller)
    assert b"\x1b[J\x1b[FSession" in shown
    assert b"DONE: 1 of 1" in shown


def test_a_small_terminal_shows_whole_failures_and_no_leftovers(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")
    cause = Cause("staging", f"cannot copy {'/long' * 60}/e.txt: there is no such file")
    pipelines = [pipeline(f"p{n}", stage(f"s{n}", task("t"))) for n in range(8)]
    played = Simulation(pipelines, lambda t: Fate(10, cause)).start().run()
    text = view.StatusView(played.observer(), played.now).text()
    height = watch._redraw(text, 0, whole=False)
    lines = re.sub(r"\x1b\[[?\d]*\w", "", capsys.readouterr().out).splitlines()
    assert len(lines) == height < 24 and max(map(len, lines)) < 80
    assert "there is no such file" in " ".join(" ".join(lines).split())
    watch._redraw(text, height, whole=True)
    assert capsys.readouterr().out == f"\x1b[{height}F\x1b[K\n\x1b[J\x1b[F{text}\n"


def test_the_batch_system_is_asked_gently_and_the_journal_is_read_once(monkeypatch):
    played, asked = Simulation(bag(task("t")), handle=JobHandle("slurm", "42")), []
    reply = JobStatus("queued", "Priority", "2031-01-01T09:00")
    monkeypatch.setattr(SYSTEMS["slurm"], "status", lambda job: asked.append(job) or reply)
    observer = played.observer()
    assert "(Priority); estimated start 2031-01-01T09:00" in view.StatusView(observer, played.now).text()
    with journals.segments(played.session.directory)[0].open("r+b") as segment:
        segment.write(b"?" * 300)
    played.start()
    for _ in range(20):
        observer.look()
    assert (asked, observer.state.counts["RUNNING"]) == ([JobHandle("slurm", "42")], 1)
    assert "Queue" not in view.StatusView(observer, played.now).text()


def test_the_end_of_one_job_is_not_taken_for_that_of_the_next(monkeypatch):
    played = Simulation(bag(task("t")), handle=JobHandle("slurm", "42")).start()

    def status(job):
        played.record(
            JobEnded(played.now, Cause("walltime", "time is up")), submission.request(played.session, 2)
        )
        return JobStatus("ended")

    monkeypatch.setattr(SYSTEMS["slurm"], "status", status)
    observer = played.observer()
    assert (observer.state.state, observer.job.words) == ("QUEUED", "being submitted")


def test_watching_ends_when_the_pilot_has_died_and_writes_nothing():
    played = Simulation(bag(task("t"))).start()
    played.job_files.exit_file.write_text("137")
    before = journals.files()
    assert "the pilot died (exit status 137)" in product.ensemble("status", "--watch", status=1).stdout
    assert journals.files() == before


def test_output_is_followed_through_split_characters_rewrites_and_pipes():
    played = Simulation(bag(task("t"))).start()
    reader = output.Reader(played.session, played.named("t"), "stdout")
    file = Path(output.path(played.session, played.named("t"), "stdout"))
    assert reader.read() == ""
    file.parent.mkdir()
    file.write_bytes("a\u00e9".encode()[:-1])
    assert reader.read() == "a"
    file.write_bytes("a\u00e9\r".encode())
    assert (reader.read(), reader.read()) == ("\u00e9\n", "")
    file.write_text("written anew")
    assert reader.read() == "written anew"
    file.unlink()
    os.mkfifo(file)
    assert reader.read() == ""


def test_following_starts_near_the_end_of_a_long_output():
    played = Simulation(bag(task("t"))).start()
    file = Path(output.path(played.session, played.named("t"), "stdout"))
    file.parent.mkdir()
    file.write_text("".join(f"line {number}\n" for number in range(100_000)))
    lines = output.Reader(played.session, played.named("t"), "stdout").read().splitlines()
    assert len(lines) < 10_000
    assert lines == [f"line {number}" for number in range(100_000 - len(lines), 100_000)]
