"""Derives a JSON Schema of the YAML format from the models, so that a new field appears by itself.

An editor sees typed values where we see text, and sees placeholders unfilled. So the schema is looser than
the models: it must never mark a file that works.
"""

from typing import Any

from ensemble.workflow import compat
from ensemble.workflow.resource import JobKeys
from ensemble.workflow.yaml import document
from resource_configs.catalog import machine_names
from resource_configs.json_schema import Schema, define, reference

_SCALAR = {"type": ["string", "number", "boolean"]}
_ANY_TEXT = {"type": ["string", "number", "boolean", "null"]}
_PLACEHOLDER = {"type": "string", "pattern": r"\{\{.+\}\}"}
_SPELT = {
    "integer": r"^\s*[+-]?[0-9][0-9_]*(\.0+)?\s*$",
    "number": r"^\s*[+-]?[0-9.][0-9_.eE+-]*\s*$",
    "boolean": r"^([Tt]rue|TRUE|[Ff]alse|FALSE|[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF|[01TtFfYyNn])$",
}
_OTHER_SPELLINGS = {"checkpoint_signal": r"^(SIG|sig)?[A-Za-z]{3}[A-Za-z0-9]?$"}
"""What a field's validator takes beyond its choices."""
_ABOUT = {
    "sweep": "One copy for each combination of these values. Use them as {{name}}.",
    "variables": "Values for {{name}} placeholders anywhere in the file.",
    "defaults": "Fields for every task below that does not give them itself.",
    "shared_data": "Files that are copied to $SHARED before the first task, from beside this file.",
    "outputs": "Files that are copied from $SHARED to beside this file at the end.",
    "command": "Shell text. A placeholder's value arrives as text, and is never executed.",
    "arguments": "One entry is one argument. $NAME expands; nothing is globbed or executed.",
    "creates": "Files that the task has to leave where it runs. Without them it has failed.",
    "results": "Names with regular expressions, whose first group is the value; or a JSON file.",
    "after": "It starts when these have ended: task, stage/task or pipeline/stage/task, with * for any text.",
    "after_at_least": "How many of the tasks that it comes after have to be done: a count, or as in 90%.",
    "workdir": "Where the command runs, from beside this file. Its logs stay in the sandbox.",
    "templates": "Files that are copied into the sandbox with their placeholders filled: in.tmpl > in.melt",
    "depends_on_files": "More input files, whose change makes an incremental run repeat the task.",
    "mem_per_process": "MB, or with a unit: 4G.",
    "pools": "Kinds of job by name, each with the keys in which it differs from `resource`.",
    "pool": "The one of `pools` that it runs in. Without this, any that it fits.",
    "max_jobs": "How many such jobs may be queued or running at once.",
    "max_node_hours": "No job is submitted that could take the session over this.",
    "min_nodes": "The fewest nodes that such a job is worth having with.",
    "min_walltime": "The shortest time that such a job is worth having for.",
    "shrink": "Give back the nodes that the remaining work cannot use.",
    "walltime": "Minutes, or 01:30:00, or 1h30m.",
}


def json_schema() -> Schema:
    definitions: dict[str, Schema] = {}
    for model in (document.Document, document.Task, document.Files, JobKeys):
        define(model, definitions)
    definitions = {name: _loosened(schema) for name, schema in definitions.items()}
    fields = {name: schema["properties"] for name, schema in definitions.items() if "properties" in schema}

    for name in ("Task", "RankGroup"):
        fields[name]["command"] = fields[name]["executable"]
    fields["Task"] |= dict.fromkeys(compat.REQUIREMENTS, _or_empty({"type": "object"}))
    for key in fields["Task"].keys() & _OTHER_SPELLINGS:
        fields["Task"][key]["anyOf"].append({"type": "string", "pattern": _OTHER_SPELLINGS[key]})
    definitions["Defaults"] = definitions["Task"] | {"properties": dict(fields["Task"])}
    definitions |= _sweeps()
    for name in ("Document", "Pipeline", "Task"):
        fields[name]["sweep"] = _or_empty(reference("Sweep"))
    for name in ("Document", "Pipeline", "Stage"):
        fields[name]["defaults"] = _or_empty(reference("Defaults"))
        fields[name]["tasks"] = _or_empty({"type": "array", "items": reference("Task")})
    for name, key in (("Document", "pipelines"), ("Document", "stages"), ("Pipeline", "stages")):
        fields[name][key] = _or_empty({"type": "array", "items": reference(key[:-1].title())})

    machine = {"type": "string", "examples": list(machine_names())}
    pools = _or_empty({"type": "object", "additionalProperties": _or_empty(reference("JobKeys"))})
    for name in ("ResourceDescription", "JobKeys"):
        fields[name] |= {
            "resource": machine,
            "schema": _ANY_TEXT,
            "system_architecture": _or_empty({"type": "object"}),
        }
    fields["ResourceDescription"]["pools"] = fields["Document"]["pools"] = pools
    fields["Document"] |= definitions.pop("Files")["properties"] | {
        "resource": _or_empty(machine, reference("ResourceDescription")),
        "variables": _or_empty({"type": "object", "additionalProperties": _ANY_TEXT}),
    }
    for properties in fields.values():
        properties |= {
            key: properties[key] | {"description": _ABOUT[key]} for key in properties.keys() & _ABOUT
        }

    top = definitions.pop("Document")
    top["anyOf"] = [{"required": [key]} for key in ("pipelines", "stages", "tasks")]
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A workflow"}
    return header | top | {"definitions": definitions}


def _sweeps() -> dict[str, Schema]:
    bound = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": _SPELT["number"]}, _PLACEHOLDER]}
    numbers = {
        "type": "object",
        "properties": dict.fromkeys(("from", "to", "step"), bound),
        "required": ["from", "to"],
        "additionalProperties": False,
    }
    files = {
        "type": "object",
        "properties": {
            "glob": _SCALAR | {"description": "One copy for each matching file, as an absolute path."}
        },
        "required": ["glob"],
        "additionalProperties": False,
    }
    values = reference("Values")
    return {
        "Values": {"anyOf": [{"type": "array", "items": _ANY_TEXT, "minItems": 1}, numbers, files]},
        "Sweep": {
            "type": "object",
            "minProperties": 1,
            "properties": {
                "file": {"anyOf": [_SCALAR, values], "description": "A CSV file: one copy for each row."},
                "zip": {
                    "anyOf": [{"type": "object", "additionalProperties": values}, values],
                    "description": "Lists whose values go together, in order.",
                },
            },
            "additionalProperties": values,
        },
    }


def _or_empty(*choices: Schema) -> Schema:
    """Allows null beside the choices, since `key:` with nothing after it asks for the default."""
    return {"anyOf": [*choices, {"type": "null"}]}


def _loosened(schema: Any) -> Any:
    """Returns a model's schema, widened to take placeholders, empty values and other spellings."""
    if not isinstance(schema, dict):
        return schema
    kind = schema.get("type")
    if "$ref" in schema:
        return schema
    for key in schema.keys() & {"anyOf", "allOf"}:
        return {key: [_loosened(choice) for choice in schema[key]]}
    if "properties" in schema:
        return schema | {"properties": {k: _or_empty(_loosened(v)) for k, v in schema["properties"].items()}}
    if kind == "object":
        values = _loosened(schema.get("additionalProperties", True))
        return {"type": "object", "additionalProperties": values is True or _or_empty(values)}
    if kind == "array":
        item = _loosened(schema.get("items", {}))
        return {"anyOf": [{"type": "array", "items": _or_empty(item)}, item]}
    if "enum" in schema or "const" in schema:
        return {"anyOf": [schema, _PLACEHOLDER]}
    if isinstance(kind, str) and kind in _SPELT:
        return {"anyOf": [schema, _PLACEHOLDER, {"type": "string", "pattern": _SPELT[kind]}]}
    kinds = kind if isinstance(kind, list) else [kind]
    return {"type": sorted({*kinds, *_SCALAR["type"]})} if "string" in kinds else schema
