"""Describes the mappings that users write in JSON Schema."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from resource_configs.checkers import Limits, WithJsonSchema
from resource_configs.inputs import Input

Schema = dict[str, Any]
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}


def define(model: type[Input], definitions: dict[str, Schema]) -> None:
    """Adds a model, and those that it uses, to the `definitions`."""
    fields = {name: _schema(annotation, definitions) for name, annotation in model.model_fields.items()}
    required = [name for name in fields if name in model.required_fields]
    definitions[model.__name__] = {
        "additionalProperties": False,
        "properties": {name: schema for name, schema in fields.items() if schema is not None},
        **({"required": required} if required else {}),
        "type": "object",
    }


def reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _schema(annotation: Any, definitions: dict[str, Schema]) -> Schema | None:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        if own := [rule.schema for rule in parts if isinstance(rule, WithJsonSchema)]:
            return own[-1]
        limits = next((rule for rule in parts if isinstance(rule, Limits)), Limits())
        bounds = {"exclusiveMinimum": limits.gt, "maximum": limits.le, "minimum": limits.ge}
        given = {key: bound for key, bound in bounds.items() if bound is not None}
        return given | (_schema(parts[0], definitions) or {})
    if origin in (Union, UnionType):
        return {"anyOf": [_schema(part, definitions) for part in parts]}
    if origin is Literal:
        return {"enum": list(parts), "type": "string"}
    if origin in (list, tuple):
        return {"items": _schema(parts[0], definitions), "type": "array"}
    if origin is dict:
        return {"additionalProperties": _schema(parts[1], definitions) or True, "type": "object"}
    if annotation is Any:
        return {}
    if issubclass(annotation, Input):
        define(annotation, definitions)
        return reference(annotation.__name__)
    return {"type": _TYPES[annotation]}
