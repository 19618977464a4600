"""Reads a user's YAML file, and keeps the line of every value for error messages.

Scalars stay text, exactly as typed, and the schema converts them where it wants a number or a truth
value. So `007`, `no` and `1.10` reach a command unchanged, and `1:30` is never a base-60 number.
"""

import codecs
import re
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from resource_configs.errors import ConfigError
from resource_configs.validation import Location, first_problem, format_location

MAX_BYTES = 256 * 2**20
MAX_DEPTH = 50
MAX_VALUES = 50_000_000

_Model = TypeVar("_Model", bound=BaseModel)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_ODD_SPACE = re.compile(r"(?:^ *-?|:)[\u00a0\u2000-\u200b\u202f\u3000]", re.MULTILINE)
_RETYPE_SPACE = "this line has a no-break space, as text from a web page may. Retype its spaces."
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class YamlFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = _read_text(path)
        try:
            self._check_size(text)
            self._root: yaml.Node | None = yaml.compose(text, Loader=_Loader)
        except yaml.YAMLError as error:
            raise ConfigError(self._explain_syntax(error, text)) from None
        self.data: Any = None if self._root is None else self._build(self._root)

    def validate(self, model: type[_Model], data: object, at: Location = ()) -> _Model:
        """Checks `data`, which stands at `at` in this file."""
        try:
            return model.model_validate(data)
        except ValidationError as error:
            location, message = first_problem(error)
            raise self.error(at + location, message) from None

    def error(self, location: Location, message: str) -> ConfigError:
        named = f"{format_location(location)}: " if location else ""
        return ConfigError(f"{self.place(location)}: {named}{message}")

    def place(self, location: Location) -> str:
        """`file:line` of a value, or of the nearest one around it that is in the file."""
        node, line = self._root, 0
        for part in location:
            if isinstance(node, yaml.MappingNode):
                key, node = next((pair for pair in node.value if pair[0].value == part), (None, None))
                line = key.start_mark.line if key else line
            elif isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
                node = node.value[part]
                line = node.start_mark.line
        return f"{self.path}:{line + 1}"

    def _at(self, item: Any, message: str) -> ConfigError:
        return ConfigError(f"{self.path}:{item.start_mark.line + 1}: {message}")

    def _check_size(self, text: str) -> None:
        # On the event stream, since composing a deeply nested file overflows libyaml's stack.
        sizes: dict[str | None, int] = {}
        open_collections: list[tuple[str | None, int]] = []
        values = 0
        for event in yaml.parse(text, Loader=_Loader):
            if isinstance(event, yaml.AliasEvent):
                if any(anchor == event.anchor for anchor, _ in open_collections):
                    raise self._at(event, f"*{event.anchor} stands inside its own anchor; move it out.")
                values += sizes.get(event.anchor, 1)
            elif isinstance(event, yaml.CollectionStartEvent):
                open_collections.append((event.anchor, values))
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = open_collections.pop()
                sizes[anchor] = values - before
            values += 1
            if len(open_collections) > MAX_DEPTH:
                raise self._at(event, f"values are nested more than {MAX_DEPTH} deep; flatten them.")
            if values > MAX_VALUES:
                raise self._at(event, f"aliases expand to over {MAX_VALUES:,} values; use fewer of them.")

    def _build(self, node: yaml.Node, in_list: bool = False) -> Any:
        if not node.tag.startswith("tag:yaml.org,2002:"):
            raise self._at(node, f"YAML reads '{node.tag}' as a tag. Put the value in quotes.")
        if isinstance(node, yaml.SequenceNode):
            return [self._build(item, in_list=True) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._build_mapping(node)
        # In a list of arguments, `null` and `~` are words like any other.
        return None if node.tag.endswith(":null") and not (in_list and node.value) else node.value

    def _build_mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._at(key, "a key must be plain text. If this is a value, put it in quotes.")
            if _ODD_SPACE.match(key.value):
                raise self._at(key, _RETYPE_SPACE)
            if key.tag.endswith(":merge"):
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise self._at(key, "`<<` takes `key: value` pairs, or an alias of them.")
                    merged = self._build_mapping(source) | merged
            elif key.value in own:
                raise self._at(key, f"the key '{key.value}' appears twice; keep one of them.")
            else:
                own[key.value] = self._build(value)
        return merged | own

    def _explain_syntax(self, error: yaml.YAMLError, text: str) -> str:
        if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
            return f"{self.path}: this is not a text file ({str(error).splitlines()[0]}). Save it as UTF-8."
        number = error.problem_mark.line
        line = "".join(text.split("\n")[number : number + 1])
        # YAML takes a no-break space for a letter, and often trips only on a later line.
        if (odd := _ODD_SPACE.search(text)) and (at := text.count("\n", 0, odd.start())) <= number:
            return f"{self.path}:{at + 1}: {_RETYPE_SPACE}"
        if line.startswith("```"):
            remedy = "Remove the ``` lines, which belong to Markdown."
        elif "\t" in line:
            remedy = "Indent with spaces, not tabs."
        elif "single document" in (error.context or ""):
            return f"{self.path}:{number + 1}: a second document starts here. Remove the `---` line."
        else:
            remedy = "Check the indentation, and quote values that have `: ` or start with a symbol."
        began = error.context_mark.line if error.context_mark else number
        context = f" ({error.context} from line {began + 1})" if began != number else ""
        return f"{self.path}:{number + 1}: this is not valid YAML: {error.problem}{context}. {remedy}"


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: the file is over {MAX_BYTES >> 20} MiB. Build the ensemble in Python.")
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        # A guess at a legacy encoding could silently change a command or a file name.
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: the file is not UTF-8 text. Save it as UTF-8.") from None
