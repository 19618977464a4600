"""Checks the table of results: as a command, in Python, as `$ENSEMBLE_AFTER`, and after an edit of `results`."""

import csv
import io
import json
import math
import shutil
import sys
from pathlib import Path

import pytest

import ensemble
from tests.support import product

STUDY = r"""
    resource: {resource: local.localhost, cpus: 2}
    tasks:
      - name: "run-{{id}}"
        sweep: {zip: {id: [099, 100], state: [-0.50, '=1+1,"x"']}}
        command: "echo E = -{{id}}.5 N = -inf; echo V 7 > log"
        metadata: {id: a, "@h": {n: -2}}
        move_output_data: ["log > $SHARED/log-{{id}}"]
        results: {n: 'N = (\S+)', v: {file: log, match: 'V (.)'}, lost: 'L = (\S+)'}
      - {name: logged, sandbox: false, command: echo L = 1 E = 2}
      - {name: plain, after: [logged, run-*], command: printenv ENSEMBLE_AFTER}
      - {name: ranks, after: [run-*, logged], ranks: 2, command: echo $ENSEMBLE_AFTER}
      - {name: implied, command: "echo ${ENSEMBLE_AFTER-none} $(test -d {{sandbox:logged}})"}
"""


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_the_table_in_all_its_forms_and_after_an_edit():
    product.run(STUDY)
    printed = product.ensemble("results", "last", "run-*", "--csv")
    assert "run-099 and 1 other task: lost: nothing in its stdout matches" in printed.stderr
    header, first, second = (row[4:] for row in csv.reader(io.StringIO(printed.stdout)))
    assert header == ["id", "values.state", "metadata.id", "'@h.n", "n", "v", "lost"]
    assert first == ["099", "-0.50", "a", "-2", "-inf", "7", ""]
    assert second[:2] == ["100", '\'=1+1,"x"']

    rows = ensemble.results("last")
    assert list(rows[0].values())[4:] == ["099", -0.5, "a", -2, -math.inf, 7, None]
    assert (rows[1]["id"], rows[2]["id"], rows[2]["state"]) == ("100", None, "DONE")
    strict = json.loads(product.ensemble("results", "last", "--json").stdout, parse_constant=pytest.fail)
    assert strict == [row | {"n": None} for row in rows]

    tasks = product.tasks()
    (file,) = {*product.output(tasks["plain"]).split(), *product.output(tasks["ranks"]).split()}
    given = rows_of(Path(file).read_text())
    assert [row["path"] for row in given] == [row["path"] for row in rows[:3]]
    assert (given[1]["values.state"], given[1]["@h.n"], given[1]["v"]) == ('=1+1,"x"', "-2", "7")
    assert product.output(tasks["implied"]) == "none\n"

    edited = STUDY.replace("lost: 'L", "e: 'E").replace("E = 2}", r"E = 2, results: {e: 'E = (\d)'}}")
    product.ensemble("resume", "last", "--update", product.write(edited.replace("id: a", "id: b")))
    rows = ensemble.results("last")
    assert [(row["e"], row["v"], row["metadata.id"]) for row in rows[:3]] == [
        ("-099.5", 7, "b"), (-100.5, 7, "b"), (2, None, None)
    ]  # fmt: skip
    assert "lost" not in rows[0]
    assert len(product.inspect()["jobs"]) == 1


SCRIPT = r"""
    import csv, os, sys
    from ensemble import AppManager, Pipeline, Stage, Task

    def total():
        if "ENSEMBLE_AFTER" in os.environ:
            return sum(int(row["e"]) for row in csv.DictReader(open(os.environ["ENSEMBLE_AFTER"])))

    pattern, resume = sys.argv[1], (sys.argv[2:] or [None])[0]
    parts = [Task(executable=f"echo {n}0 {n}", results={"e": pattern}) for n in (1, 2)]
    gather = Task(function=total, after=parts)
    later = Task(function=total)
    manager = AppManager(resume=resume)
    manager.resource_desc = {"resource": "local.localhost", "cpus": 1, "walltime": 5}
    manager.workflow = [Pipeline(stages=[Stage(tasks=[*parts, gather]), Stage(tasks=[later])])]
    manager.run()
    print("found", gather.result, later.result, [task.result_values["e"] for task in parts])
"""


def test_a_call_gets_the_table_and_a_resumed_script_takes_results_again():
    def run(*arguments):
        return product.finish(product.start(sys.executable, product.write(SCRIPT, "s.py"), *arguments)).stdout

    assert "found 3 None [1, 2]" in run(r"(\d+)$")
    assert "found 3 None [10, 20]" in run(r"^(\d+)", "last")


@pytest.mark.parametrize(
    "stored", sorted((product.ROOT / "tests/stored").glob("format-*")), ids=lambda path: path.name
)
def test_a_stored_session_has_a_table(stored):
    rows = ensemble.results(shutil.copytree(stored / "session", "copy"))
    assert "DONE" in {row["state"] for row in rows}
    assert {tuple(row)[:4] for row in rows} == {("path", "state", "seconds", "sandbox")}
