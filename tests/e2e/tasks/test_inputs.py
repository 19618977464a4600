"""Templates on their way into sandboxes, and what a real run finds out about its tasks' input files."""

import hashlib
import shutil
from pathlib import Path

from ensemble import AppManager, Pipeline, Stage, Task
from ensemble.client.inputs.changes import InputChanges
from ensemble.client.session_client import SessionClient
from ensemble.client.yaml_request import request_from_yaml
from ensemble.session import store
from tests.support import product

STUDY = """
stages:
  - tasks:
      - name: make
        command: echo '{{{{broken}}}}' | tee {{here}}/made {{here}}/uploaded {{here}}/run.tmpl
        download_output_data: ["{{here}}/made > delivered"]
  - tasks:
      - name: "append-{{n}}"
        sweep: {n: {from: 1, to: 12}}
        command: sed -i "$ a {{n}}" {{here}}/log
      - {name: read, command: "cat {{here}}/made", ranks: 2}
      - {name: direct, command: cat, arguments: ["{{here}}/made"], sandbox: false}
      - {name: upload, command: "true", upload_input_data: [uploaded, delivered]}
      - {name: deck, sweep: {T: [1.50]}, templates: [run.tmpl > bin/], command: bin/run.tmpl}
      - {name: own-path, command: "X=1 tool", environment: {PATH: "{{here}}/bin:$PATH"}, pre_exec: "true"}
resource: {resource: local.localhost, share_cores: true}
"""


def sha256(path):
    return f"sha256:{hashlib.sha256(Path(path).read_bytes()).hexdigest()}"


def check_what_inspect_shows():
    tasks = product.tasks()
    assert product.output(tasks["deck"]) == "T=1.50 unset\n"
    assert tasks["read"]["inputs"] == [
        {"path": f"{Path.cwd()}/made", "role": "named", "digest": sha256("made")}
    ]
    assert tasks["append-1"]["inputs"] == tasks["deck"]["executables"] == []
    for name, path in {"direct": shutil.which("cat"), "own-path": f"{Path.cwd()}/bin/tool"}.items():
        (found,) = tasks[name]["executables"]
        assert (found["path"], found["digest"]) == (path, sha256(path))
        assert found["looked_up"]["before_steps"] == (name == "own-path")
    text = product.ensemble("inspect", "last", "direct").stdout
    assert f"made  {sha256('made')}" in text and "as the job found it on" in text


def test_a_run_knows_what_its_tasks_have_read_and_what_they_have_written():
    Path("log").write_text("title\n")
    Path("run.tmpl").write_text("#!/bin/sh\necho T={{T}} ${x-unset}\n")
    Path("run.tmpl").chmod(0o755)
    Path("bin").mkdir()
    shutil.copy("run.tmpl", "bin/tool")
    product.run(STUDY)
    check_what_inspect_shows()
    state = SessionClient.open(store.find("last")).state

    def changes():
        found = InputChanges(Path.cwd())
        stages = request_from_yaml(Path("run.yaml")).workflow.pipelines[0].stages
        files = {t.name: found.changed_file(state.tasks[t.uid], t) for stage in stages for t in stage.tasks}
        return {name: file for name, file in files.items() if file}, found.warnings()

    Path("run.tmpl").write_text("#!/bin/sh\necho T={{T}} ${x-unset}\n")
    for name in ("log", "made", "uploaded", "delivered"):
        Path(name).touch()
    unchanged, (warning,) = changes()
    assert unchanged == {}
    assert warning.startswith("log changed while ") and "`depends_on_files`" in warning
    for name in ("log", "made", "uploaded", "run.tmpl"):
        Path(name).write_text("edited")
    assert changes()[0] == {"read": "made", "direct": "made", "upload": "uploaded", "deck": "run.tmpl"}


def test_each_copy_of_a_sweep_may_have_a_template_of_its_own():
    for name in "ab":
        Path(f"{name}.tmpl").write_text(name + "={{T}}")
    sweep = {"deck": ["a", "b"], "T": [1, 2]}
    product.run({"tasks": [{"sweep": sweep, "templates": ["{{deck}}.tmpl > in"], "command": "cat in"}]})
    assert [product.output(task) for task in product.inspect()["tasks"]] == ["a=1", "a=2", "b=1", "b=2"]


def test_what_a_callback_adds_has_its_template_and_its_digests():
    def add():
        Path("in.tmpl").write_text("second {{T}}")
        pipeline.add_stages(Stage(tasks=second))

    Path("in.tmpl").write_text("first {{T}}")
    first, second = (Task(command="cat in", templates="in.tmpl > in", metadata={"T": T}) for T in (1, 2))
    manager = AppManager()
    manager.workflow = [pipeline := Pipeline(stages=Stage(tasks=first, post_exec=add))]
    manager.run()
    assert [Path(task.path, "in").read_text() for task in (first, second)] == ["first 1", "second 2"]
    tasks = SessionClient.open(store.find("last")).state.tasks.values()
    assert len({file.digest for task in tasks for file in task.spec.files}) == 2
