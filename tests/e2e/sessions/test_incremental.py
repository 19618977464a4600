"""Incremental runs, with real files and processes. `tests/unit/client/test_incremental_runs.py` has the graphs."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ensemble.mirrors import profiles
from ensemble.session.directory import Session
from tests.support import product
from tests.support.injected_failures import here, is_alive, pid_in
from tests.support.resources import LOCAL, SLURM
from tests.support.waiting import until, wait_for

STUDY = """
    resource: {resource: local.localhost}
    tasks:
      - name: md-{{T}}
        sweep: {T: [300, 320]}
        command: echo $ENSEMBLE_TASK $ENSEMBLE_ATTEMPT >>"$RAN"; echo E=-{{T}} P=7 | tee log
        creates: [log]
        results: {energy: 'E=(\\S+)'}
      - name: fit
        command: ./fit.sh {{sandbox:md-*}}/log
        workdir: "{{here}}/out"
        creates: [fit.txt]
      - name: quiet
        command: echo first
        sandbox: false
"""
FIT = '#!/bin/sh\necho $ENSEMBLE_TASK $ENSEMBLE_ATTEMPT >>"$RAN"\n{}\n'


def ran():
    """Returns the names of the tasks that have run since the last call. All of them were first attempts."""
    lines = [line.split() for line in Path("ran").read_text().splitlines()]
    Path("ran").write_text("")
    assert {attempt for _, attempt in lines} <= {"1"}
    return sorted(path.rpartition("/")[2] for path, _ in lines)


def planned(*options):
    plan = json.loads(product.ensemble("plan", "run.yaml", "--incremental", "--json", *options).stdout)
    return {task["path"].rpartition("/")[2]: tuple(task["reason"].values()) for task in plan["tasks"]}


def contents(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_files_decide_what_runs_and_replaced_results_stay_until_they_are_cleaned(monkeypatch):
    monkeypatch.setenv("RAN", str(here("ran")))
    Path("out").mkdir()
    Path(product.write(FIT.format('cat "$@" >fit.txt'), "fit.sh")).chmod(0o755)
    product.run(STUDY)
    assert ran() == ["fit", "md-300", "md-320"]
    first = Path("out/fit.txt").read_text()

    os.utime("fit.sh")
    product.write(
        study := STUDY.replace("{energy:", "{pressure: 'P=(\\d)', energy:").replace("first", "second")
    )
    before = contents("sessions")
    assert planned() == {"quiet": ("changed", "its command changed")}
    refused = product.run(study + "      - {command: x, ranks: 4000}\n", "--incremental", status=2)
    assert "run.yaml:16" in refused.stderr
    assert contents("sessions") == before

    # The mended script writes nothing, so only its earlier file could let it pass.
    product.write(FIT.format("true"), "fit.sh")
    said = product.run(study, "--incremental", status=1)
    assert "fit: fit.sh changed" in said.stderr and "[missing_output]" in said.stdout
    assert ran() == ["fit"]
    found = product.inspect()
    assert found["tasks"][0]["results"] == {"pressure": 7, "energy": -300}
    assert Path(found["replaced"][0]["sandbox"], ".created/fit.txt").read_text() == first
    shown = product.ensemble("inspect", "last", "quiet").stdout
    assert "| second" in shown and "| first" not in shown

    product.write(FIT.format('cat "$@" >fit.txt'), "fit.sh")
    study = study.replace("300, 320", "290, 300").replace("P=7", "P=8")
    product.run(study, "--keep", "md-300")
    assert ran() == ["fit", "md-290"]
    assert Path("out/fit.txt").read_text() == "E=-290 P=8\nE=-300 P=7\n"
    assert planned() == {}
    gone = json.loads(product.ensemble("inspect", "last", "md-320", "--json").stdout)
    assert gone["tasks"] == []
    assert [Path(each["stdout"]).read_text() for each in gone["replaced"]] == ["E=-320 P=7\n"]

    Path(product.tasks()["md-300"]["sandbox"], "log").unlink()
    assert [kind for kind, _ in planned().values()] == ["missing_output", "upstream"]

    product.ensemble("report", "last", "-o", "report.html")
    shown = json.loads(Path("report.html").read_text().partition('json">')[2].partition("</script>")[0])[
        "tasks"
    ]
    assert shown["replaced"][str(shown["name"].index("md-320"))][1] == "it has left the workflow"
    profiles.export(Session(Path(found["directory"])), Path("profiles"))
    assert Path("profiles/tasks.prof").read_text().count("task_run_stop") == 8

    assert "4 replaced results" in product.ensemble("clean", "last", status=1).stdout
    assert len(product.inspect()["replaced"]) == 4
    product.ensemble("clean", "last", "--yes")
    assert product.inspect()["replaced"] == [] == list(Path(found["directory"], "replaced").iterdir())
    assert len(list(Path("sessions").iterdir())) == 1


def test_an_edit_ends_only_the_running_tasks_that_it_makes_stale_and_an_open_job_takes_the_next():
    def study(word, wait):
        return {
            "resource": LOCAL,
            "tasks": [
                {"name": "stale", "command": f"echo $$ >{here(word)}; echo {word} >made; {wait}"},
                {"name": "steady", "command": f"echo $$ >>{here('steady')}; {until('go')}"},
                {"name": "reader", "command": "cat {{sandbox:stale}}/made"},
            ],
        }

    product.run(study("old", "sleep 200"), "--keep-open", "--detach")
    old, steady = pid_in("old"), pid_in("steady")
    said = product.run(study("new", "true"), "--incremental", "--detach")
    assert "Stopped, to start over or for good: stale." in said.stderr
    assert not is_alive(old) and is_alive(steady)
    Path("go").touch()
    wait_for(lambda: product.tasks()["reader"]["state"] == "DONE", "the reader")
    assert product.output(product.tasks()["reader"]) == "new\n"

    product.run(study("broken", "false"), "--incremental", status=1)
    product.run(study("last", "true"), "--incremental")
    product.ensemble("cancel", "last")
    found = product.inspect()
    assert (found["state"], len(found["jobs"]), Path("steady").read_text()) == ("DONE", 1, f"{steady}\n")
    assert product.output(found["tasks"][2]) == "last\n"
    made = [
        Path(each["sandbox"], "made").read_text()
        for each in found["replaced"]
        if each["path"].endswith("stale")
    ]
    assert made == ["old\n", "new\n", "broken\n"]


def test_a_queued_job_takes_an_edit_at_once_unless_a_task_does_not_fit_it(slurm):
    resource = SLURM | {"nodes": 1, "batch_options": ["--hold"]}
    tasks = [{"name": "a", "command": "echo old"}]
    product.run({"resource": resource, "tasks": tasks}, "--detach")
    wide = [{"name": "a", "command": "true", "ranks": 2, "ranks_per_node": 1}]
    said = product.run({"resource": resource | {"nodes": 2}, "tasks": wide}, "--incremental", status=2)
    assert "That is for the job that" in said.stderr
    tasks = [{"name": "b", "command": "echo b"}, {"name": "a", "command": "echo new"}]
    product.run({"resource": resource, "tasks": tasks}, "--incremental", "--detach")
    subprocess.run(["scontrol", "release", product.inspect()["jobs"][0]["id"]], check=True)
    product.ensemble("resume", "last")
    assert {name: product.output(task) for name, task in product.tasks().items()} == {
        "b": "b\n",
        "a": "new\n",
    }


def test_another_folders_session_and_a_rehearsal_are_not_taken_for_the_workflows_own(monkeypatch):
    monkeypatch.setenv("ENSEMBLE_SESSIONS", str(here("sessions")))
    document = {"incremental": True, "tasks": [{"name": "a", "command": "true"}]}
    for folder in ("one", "two"):
        Path(folder).mkdir()
        product.write(document, f"{folder}/run.yaml")
    product.ensemble("run", "one/run.yaml", "--rehearse")
    assert "In a new session, 1 of 1" in product.ensemble("run", "one/run.yaml", "--only", "a").stderr
    assert "--session" in product.ensemble("run", "two/run.yaml", status=2).stderr
    assert "0 of 1 task will run" in product.ensemble("run", "two/run.yaml", "--session", "last").stderr


def test_a_session_of_the_first_release_goes_on_with_only_what_has_failed_or_changed():
    stored = Path(shutil.copytree(product.ROOT / "tests/stored/format-1", "stored"))
    os.utime(stored / "in.txt", (0, 0))  # That release kept no digests, so the time decides.
    study = (stored / "study.yaml").read_text().replace('"007", "1.10"', '"new", "1.10", "007"')
    (stored / "study.yaml").write_text(study.replace("sleep 60, timeout: 0.5", "echo mended"))
    before = {path: task["started"] for path, task in product.tasks("stored/session").items()}
    product.ensemble("run", "stored/study.yaml", "--session", "stored/session")
    again = [
        path for path, task in product.tasks("stored/session").items() if task["started"] != before.get(path)
    ]
    assert [path.rpartition("/")[2] for path in again] == ["solver", "flaky", "small", "slow", "skipped"]
    assert all(path.startswith("case-new/") for path in again[:3])


IN_A_FOLDER = """
    incremental: true
    resource: {resource: local.localhost}
    variables: {digits: 2}
    tasks:
      - sweep: {cif: {glob: "*.cif"}}
        command: echo $ENSEMBLE_TASK $ENSEMBLE_ATTEMPT >>"$RAN"; cat {{cif}}
      - name: fit
        command: echo $ENSEMBLE_TASK $ENSEMBLE_ATTEMPT >>"$RAN"; echo {{digits}} >{{here}}/fit.txt
        workdir: "{{here}}"
        creates: [fit.txt]
"""


def test_a_folder_keeps_its_results_whatever_its_path_and_a_copy_spares_the_original(monkeypatch):
    monkeypatch.setenv("RAN", str(here("ran")))
    monkeypatch.delenv("ENSEMBLE_SESSIONS", raising=False)
    Path("study").mkdir()
    product.write("NaCl", "study/a.cif")
    product.write(IN_A_FOLDER, "study/run.yaml")
    with monkeypatch.context() as inside, ThreadPoolExecutor() as threads:
        inside.chdir("study")
        list(threads.map(lambda _: product.ensemble("run", "run.yaml"), range(2)))
    assert len(os.listdir("study/sessions")) == 1 and ran() == ["fit", "task.000000"]

    shutil.copytree("study", "study2", symlinks=True)
    product.ensemble("run", "study2/run.yaml", "--set", "digits=3")
    assert ran() == ["fit"]
    assert [Path(each, "fit.txt").read_text() for each in ("study", "study2")] == ["2\n", "3\n"]

    os.rename("study2", "moved")
    os.symlink("moved", "link")
    for folder in ("link", "moved"):
        assert "0 of 2 tasks" in product.ensemble("run", f"{folder}/run.yaml", "--set", "digits=3").stderr
    assert not Path("study2").exists()


def test_a_stored_campaign_goes_on_with_the_tasks_that_its_last_run_left():
    shutil.copytree(product.ROOT / "tests/stored/format-2-campaign", "stored")
    said = product.ensemble("run", "stored/study.yaml", "--session", "stored/session").stderr
    assert "2 of 5 tasks will run:\n  upstream  table, submitted/submit-1/extra: " in said
    table = Path(product.tasks("stored/session")["table"]["sandbox"], "table.csv").read_text()
    assert table == "T,model,word,seen\n290,eam,temperature,290\n300,eam,temperature,300\n"


def test_a_stored_session_with_sweeps_runs_only_the_copy_that_has_lost_its_file():
    shutil.copytree(product.ROOT / "tests/stored/format-2-sweeps", "stored")
    command = "run", "stored/study.yaml", "--session", "stored/session"
    assert "0 of 14 tasks will run" in product.ensemble(*command).stderr
    Path(product.tasks("stored/session")["case-6"]["sandbox"], "log").unlink()
    assert (
        "2 of 14 tasks will run:\n  missing_output  case-6: log is gone" in product.ensemble(*command).stderr
    )
    table = Path(product.tasks("stored/session")["table"]["sandbox"], "table.csv").read_text()
    assert [row.rpartition(",")[2] for row in table.split()] == ["energy", "10", "20", "50", "60", "30", "44"]
