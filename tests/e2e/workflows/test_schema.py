"""`ensemble schema` accepts what the reader accepts, as an editor sees it, and marks mistakes."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from ensemble.workflow.yaml import document
from tests.support import product
from tests.support.yaml_reading import read

MANUAL = re.findall(r"```yaml\n(.*?)```", (product.ROOT / "docs/yaml.md").read_text(), re.DOTALL)
EXAMPLES = sorted((product.ROOT / "examples").rglob("*.yaml"))
LOOSE = """
name: 2024
resource: {resource: generic.slurm, walltime: 01:30:00, nodes: "{{n}}", schema: local, setup: module load x}
variables: {n: 2, on_error: abort}
on_failure: "{{on_error}}"
outputs: [{source: a, target: b}]
defaults:
pipelines:
  - name: 1
    sweep: {zip: {a: [1, null], b: {from: 001, to: "{{n}}"}}, file: [x]}
    defaults: {command: true, pre_exec: [a, {0: [b]}]}
    tasks:
      - {name: 7, ranks: "{{n}}", mpi: "yes", gpus_per_rank: 1/2, arguments: [1.10, no, null], environment: {A: }}
      - {cpu_reqs: {cpu_processes: 2}, arguments: one, timeout: 5m, priority: "-3", tags: {colocate: 1}, stdout: }
      - {after: 7, after_at_least: 90%}
      - {after: [7, "1/*/{{n}}"], after_at_least: 1}
      - {rank_groups: {ranks: "{{n}}", command: x}, exec_scope: rank, link_input_data: a > b, metadata: {a: [1]}}
"""


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(product.ensemble("schema").stdout)
    kind = jsonschema.validators.validator_for(schema)
    kind.check_schema(schema)
    return kind(schema)


def as_an_editor_reads(text):
    return json.loads(json.dumps(yaml.safe_load(text)))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_are_valid(validator, path):
    assert list(validator.iter_errors(as_an_editor_reads(path.read_text()))) == []


@pytest.mark.parametrize("text", [LOOSE, *MANUAL], ids=range(len(MANUAL) + 1))
def test_the_reader_and_the_schema_accept_the_manual_and_every_loose_spelling(validator, text):
    Path("cases.csv").write_text("Material,Time step\nargon,0.005\n")
    assert read(text).workflow.pipelines
    assert list(validator.iter_errors(as_an_editor_reads(text))) == []


@pytest.mark.parametrize(
    "text",
    [
        "name: nothing to run",
        "tasks: [{comand: x}]",
        "tasks: [{command: x, ranks: two}]",
        "tasks: [{command: x, ranks: 0}]",
        "tasks: [{command: x, exec_scope: node}]",
        "tasks: [{command: x, sweep: {a: {from: 1}}}]",
        "stages: [{sweep: {a: [1]}, tasks: [{command: x}]}]",
        "defaults: {rank: 2}\ntasks: [{command: x}]",
        "resource: {resource: x, node: 1}\ntasks: [{command: x}]",
    ],
)
def test_mistakes_are_marked(validator, text):
    assert not validator.is_valid(as_an_editor_reads(text))


def test_every_key_of_a_task_is_offered(validator):
    assert set(validator.schema["definitions"]["Task"]["properties"]) == set(document.Task.known_keys())
