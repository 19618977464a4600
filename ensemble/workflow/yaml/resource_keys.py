"""Makes one resource description of a file's `resource`, `pools` and `max_node_hours`, and the command's options."""

from typing import Any

from ensemble.workflow.overrides import Overrides
from ensemble.workflow.resource import SESSION_KEYS, THIS_COMPUTER, ResourceDescription
from ensemble.workflow.yaml.document import Document
from ensemble.workflow.yaml.placeholders import Problem
from resource_configs.mistakes import Location, ValidationError, first_mistake
from resource_configs.yamlfile import YamlFile


def validated(file: YamlFile, data: dict[str, Any], overrides: Overrides) -> tuple[Document, list[str]]:
    """Returns the document, whose `resource` has all of those, and the warnings about keys that no longer hold."""
    warnings: list[str] = []
    written = data.get("resource") or {}
    if isinstance(written, list) or not (overrides.resource or any(map(data.get, SESSION_KEYS))):
        return file.validate(Document, data), warnings
    written = {"resource": written} if isinstance(written, str) else dict(written)
    for key in SESSION_KEYS:
        if data.get(key) and written.get(key):
            raise Problem((key,), "`resource` has this too. Keep one of the two.")
        # The options are applied to values that are known to be in order.
        if value := data.get(key) or written.get(key):
            written[key] = getattr(_described(file, Document, {key: value}), key)
    if not data.get("resource"):
        named = (pool.get("resource") for pool in written.get("pools", {}).values())
        written["resource"] = next(filter(None, named), overrides.resource.get("resource", THIS_COMPUTER))
    if overrides.resource:
        written, warnings = overrides.over(written)
    document: Document = file.validate(Document, data | {"resource": None})
    document.resource = _described(file, ResourceDescription, written)
    return document, warnings


def place(file: YamlFile, key: str, *below: str) -> str:
    """Returns the `file:line` of a key of the description."""
    return file.place(_location(file, (key, *below)))


def _described(file: YamlFile, model: type[Document | ResourceDescription], keys: dict[str, Any]) -> Any:
    try:
        return model.model_validate(keys)
    except ValidationError as error:
        mistake = first_mistake(error)
        raise Problem(_location(file, mistake.location), mistake.message) from None


def _location(file: YamlFile, at: Location) -> Location:
    return at if at and at[0] in SESSION_KEYS and file.data.get(at[0]) else ("resource", *at)
