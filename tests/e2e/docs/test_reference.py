"""The manual names all that is public, and the commands' table nothing else."""

import json
import re
from typing import get_args

import click
import pytest
import yaml

import ensemble
from ensemble import entk, exceptions, states, tools
from ensemble.cli import ensemble as command_line
from ensemble.client.manager.options import Options
from ensemble.model.cause_kinds import CauseKind
from ensemble.workflow.description import RankGroup, TaskFields
from ensemble.workflow.resource import ResourceDescription
from ensemble.workflow.yaml.document import Document
from ensemble.workflow.yaml.schema import json_schema
from resource_configs import schema
from tests.support import product
from tests.support.manual import PAGES, blocks, missing, prose

# Ensemble sets these for its own processes. LOCAL is only a part of a pattern.
NOT_FOR_USERS = {
    "CALL",
    "CALL_REPORT",
    "EXPORTS",
    "FORK_RANK",
    "LOCAL",
    "MARK",
    "NAMES",
    "SPARE",
    "SUBMIT_ENVIRONMENT",
    "WORKER_NOTE",
}


def reference(heading):
    return prose("reference.md", heading)


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_table_of_commands_has_exactly_the_commands_and_their_options():
    listed = {}
    table = reference("## Commands").split("\n### ")[0]
    for command, options in re.findall(r"^\| (?:`(\w+)[^|]*)?\|([^|]*)\|", table, re.MULTILINE):
        if command:
            flags = listed[command] = set()
        flags.update(re.findall(r"`(-[\w-]+)", options))
    assert listed == {
        name: {flag for each in command.params if isinstance(each, click.Option) for flag in each.opts}
        for name, command in command_line.commands.items()
    }


def test_every_exported_name_is_listed():
    text = reference("## Python")
    assert missing(ensemble.__all__, text) == []
    assert [name for name in entk.__all__ if f"`ensemble.entk.{name}(" not in text] == []
    assert missing(exceptions.__all__, reference("### `exceptions`")) == []
    assert missing(tools.__all__, reference("### `tools`")) == []
    assert missing(public(vars(states)) - {"Final"}, reference("### `states`")) == []


@pytest.mark.parametrize("name", ["Task", "Stage", "Pipeline", "AppManager", "Executor"])
def test_every_public_attribute_is_listed(name):
    instance = getattr(ensemble, name)()
    names = public(dir(instance))
    if name == "Task":
        names -= {*TaskFields.known_keys(), "entk", "function", "args", "kwargs"}
    if name == "AppManager":
        names |= set(Options.model_fields)
    if name == "Executor":
        instance.shutdown()
    assert missing(names, reference(f"### `{name}`")) == []


@pytest.mark.parametrize(
    ("model", "page", "heading"),
    [
        (Document, "yaml.md", "## Keys"),
        (RankGroup, "placement.md", "## Ranks that differ"),
        (schema.Machine, "adding-a-machine.md", "## Keys"),
        (schema.NodeSpec, "adding-a-machine.md", "### `node`"),
        (schema.GpuSpec, "adding-a-machine.md", "### `gpus`"),
        (schema.BatchSpec, "adding-a-machine.md", "### `batch`"),
        (schema.QueueSpec, "adding-a-machine.md", "### `batch`"),
        (schema.LaunchSpec, "adding-a-machine.md", "### `launch`"),
    ],
)
def test_every_key_is_listed(model, page, heading):
    assert missing(set(model.known_keys()) - {"executable"}, prose(page, heading)) == []


def choices(definition):
    """Returns the values of a JSON Schema's enumerations, at any depth."""
    if isinstance(definition, dict):
        return [*definition.get("enum", ()), *choices(list(definition.values()))]
    return [value for item in definition for value in choices(item)] if isinstance(definition, list) else []


@pytest.mark.parametrize(
    ("page", "definition", "model", "only_in_python"),
    [
        ("task-fields.md", "Task", TaskFields, ["function", "args", "kwargs"]),
        ("resources.md", "ResourceDescription", ResourceDescription, []),
    ],
)
def test_a_reference_page_has_the_schemas_keys_with_their_defaults_and_choices(
    page, definition, model, only_in_python
):
    rows = re.findall(r"^\| (`[^|]+) \|([^|]*)\|(.*)\|$", prose(page), re.MULTILINE)
    listed = [
        (key, default, meaning) for keys, default, meaning in rows for key in re.findall(r"`(\w+)`", keys)
    ]
    properties = json_schema()["definitions"][definition]["properties"]
    assert sorted(key for key, _, _ in listed) == sorted([*properties, *only_in_python])
    assert set(properties) >= set(model.known_keys())
    unset = model.model_validate({"resource": "local.localhost"} if "resource" in properties else {})
    for key, default, meaning in listed:
        if key in model.model_fields and key != "resource":
            value, stated = getattr(unset, key), yaml.safe_load(default.strip(" `"))
            is_empty = not (value or isinstance(value, int | float))
            assert stated == (None if is_empty else value), key
        assert [each for each in choices(properties.get(key)) if f"`{each}`" not in meaning] == [], key


def test_every_kind_of_cause_is_listed():
    assert missing(get_args(CauseKind), prose("failures.md", "## Causes")) == []


def test_every_variable_is_listed():
    files = [path for name in ("ensemble", "launch_methods") for path in (product.ROOT / name).rglob("*.py")]
    found = {name for path in files for name in re.findall(r"\bENSEMBLE_([A-Z_]+)\b", path.read_text())}
    text = reference("## Environment variables") + prose("tasks.md", "## Variables in a rank")
    assert missing({f"ENSEMBLE_{name}" for name in found - NOT_FOR_USERS}, text) == []


def fields(value):
    """At every depth, but for the mappings whose keys are data."""
    if isinstance(value, list):
        return {name for item in value for name in fields(item)}
    if isinstance(value, dict):
        return {*value, *fields([item for key, item in value.items() if key not in ("files", "counts")])}
    return set()


def test_every_json_field_is_listed():
    product.run({"tasks": [{"name": "bad", "command": "false"}]}, status=1)
    shapes = reference("## JSON").split("\n### ")[0]
    for command in (["plan", "run.yaml"], ["inspect", "last"], ["status", "last", "bad"], ["list"]):
        answer = json.loads(product.ensemble(*command, "--json").stdout)
        assert missing(fields(answer), shapes + reference(f"### {command[0]}")) == [], command
    with_json = [
        name for name, each in command_line.commands.items() if any("--json" in p.opts for p in each.params)
    ]
    assert sorted(re.findall(r"\n### (\w+)", reference("## JSON"))) == sorted(with_json)


def test_the_architecture_has_every_package_and_names_only_files_that_exist():
    text = prose("architecture.md")
    packages = [path.parent.name for path in (product.ROOT / "ensemble").glob("*/__init__.py")]
    assert [name for name in packages if f"`ensemble/{name}`" not in text] == []
    roots = (product.ROOT, product.ROOT / "ensemble")
    paths = re.findall(r"`([\w.]+/[\w./]*)`", text)
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_no_block_is_overlooked():
    for page, path in PAGES.items():
        assert len(re.findall(r"```|~~~", path.read_text())) == 2 * len(blocks(page)), page
