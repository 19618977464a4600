"""Checks `creates` and `results` for every kind of start."""

import json

from tests.support import product

EVERY_START = r"""
    on_failure: continue
    resource: {resource: local.localhost, cpus: 2}
    defaults: {results: {e: '^E = (\S+)$'}}
    tasks:
      - {name: plain, command: echo E = 1}
      - {name: shell, command: "echo E = 0; echo E = 2; touch made", creates: made}
      - {name: ranks, ranks: 2, command: "echo E = 3; touch $SHARED/r$ENSEMBLE_RANK", creates: [$SHARED/r0, ../r1]}
      - {name: logged, command: echo E = 4, sandbox: false}
      - {name: logged-shell, command: "echo E = 5; echo E = 0 >&2", sandbox: false}
      - {name: file, command: "echo x 1.0D+03 > log", results: {x: {file: log, match: 'x (.*)'}}}
      - name: json
        command: |
          echo '{"e": -1.5, "ok": true, "list": []}' > out.json
        results: out.json
      - {name: lacking, command: echo E = 6, creates: [a.dat]}
      - {name: retried, command: "test $ENSEMBLE_ATTEMPT = 1 || touch a", creates: a, retries: 1, retry_pause: 0}
      - {name: "quick{{i}}", sweep: {i: {from: 1, to: 60}}, command: "echo E = {{i}}"}
      - {name: "touch{{i}}", sweep: {i: {from: 1, to: 60}}, command: "touch 3{{i}}", creates: "{{i}}3"}
"""


def test_every_kind_of_start_is_examined():
    product.run(EVERY_START, status=1)
    tasks = product.tasks()
    names = ("plain", "shell", "ranks", "logged", "logged-shell")
    assert [tasks[name]["results"] for name in names] == [{"e": n} for n in (1, 2, 3, 4, 5)]
    assert [tasks[f"quick{i}"]["results"]["e"] for i in range(1, 61)] == list(range(1, 61))
    assert [i for i in range(1, 61) if tasks[f"touch{i}"]["state"] == "DONE"] == [3, 33]
    assert (tasks["file"]["state"], tasks["file"]["results"]) == ("DONE", {"e": None, "x": 1000.0})
    assert tasks["file"]["result_notes"] == ["e: nothing in its stdout matches the pattern"]
    assert tasks["json"]["results"] == {"e": -1.5, "ok": True, "list": None}
    lacking = tasks["lacking"]
    assert (lacking["state"], lacking["exit_code"], lacking["cause"]["kind"]) == (
        "FAILED",
        0,
        "missing_output",
    )
    assert "a.dat" in lacking["cause"]["message"]
    assert (tasks["retried"]["state"], tasks["retried"]["attempts"]) == ("DONE", 2)


def test_pooled_calls_are_examined_and_a_callback_sees_their_results():
    printed = product.script(
        r"""
        import json
        from ensemble import AppManager, Pipeline, Stage, Task

        def work(n):
            print("E =", n)
            if n != 20:
                open("made", "w").close()

        fields = {"results": {"e": r"E = (\d+)"}, "creates": "made"}
        tasks = [Task(function=work, args=(n,), **(fields if n % 3 else {})) for n in range(60)]
        stage, pipeline, manager = Stage(), Pipeline(), AppManager()
        stage.add_tasks(tasks)
        stage.post_exec = lambda: print(json.dumps([(task.state, task.result_values) for task in tasks]))
        pipeline.add_stages(stage)
        manager.resource_desc = {"resource": "local.localhost", "cpus": 1, "walltime": 5}
        manager.workflow = [pipeline]
        manager.run()
        """,
        status=None,
    )
    expected = [["DONE", {"e": n} if n % 3 else {}] for n in range(60)]
    expected[20] = ["FAILED", {"e": None}]
    assert json.dumps(expected) in printed.stdout, printed.stdout + printed.stderr
