"""Reads a user's YAML file, and keeps the line of every value for error messages.

Scalars stay text, exactly as typed, and the schema converts them where it wants a number or a truth
value. So `007`, `no` and `1.10` reach a command unchanged, and `1:30` is never a base-60 number.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

import yaml

from resource_configs.errors import ConfigError
from resource_configs.inputs import Input
from resource_configs.mistakes import Location, ValidationError, first_mistake, format_location
from resource_configs.textfile import read_text

MAX_DEPTH = 50
MAX_VALUES = 50_000_000
MAX_CHARACTERS = 2**30

_Model = TypeVar("_Model", bound=Input)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_ODD_SPACE = re.compile(r"(?:^ *-?|:)[\u00a0\u2000-\u200b\u202f\u3000]", re.MULTILINE)
_RETYPE_SPACE = "this line has a no-break space, as text from a web page may. Retype its spaces."
_TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep; flatten them."
_QUOTE_PLACEHOLDER = 'YAML reads a bare {{ as the start of a mapping. Put the value in quotes: "{{name}}".'


class YamlFile:
    """Holds a YAML file's `data`, and makes errors that name the line of a value in it."""

    def __init__(self, path: Path, all_text_under: Collection[str] = ()) -> None:
        """Reads and parses the file.

        In the mappings under the keys `all_text_under`, even `null` and `~` are text.
        """
        self.path = path
        self._all_text_under = all_text_under
        self.text = text = read_text(path)
        self._built: dict[tuple[int, bool], Any] = {}
        try:
            self._check_size(text)
            self._root: yaml.Node | None = yaml.compose(text, Loader=_Loader)
        except yaml.YAMLError as error:
            raise ConfigError(self._explain_syntax(error, text)) from None
        self.data: Any = None if self._root is None else self._build(self._root)
        self._built.clear()

    def validate(self, model: type[_Model], data: object, at: Location = ()) -> _Model:
        """Checks `data`, which stands at `at` in this file."""
        try:
            return model.model_validate(data)
        except ValidationError as error:
            location, message, _ = first_mistake(error)
            raise self.error(at + location, message) from None

    def error(self, location: Location, message: str, near: str = "") -> ConfigError:
        named = f"{format_location(location)}: " if location else ""
        return ConfigError(f"{self.place(location, near)}: {named}{message}")

    def place(self, location: Location, near: str = "") -> str:
        """Returns the `file:line` of a value, or of the nearest one around it that is in the file.

        In a value of several lines, it is the first that has the text `near`.
        """
        node, line = self._root, 0
        for part in location:
            if isinstance(node, yaml.MappingNode):
                key, node = next((pair for pair in _pairs(node) if pair[0].value == part), (None, None))
                line = key.start_mark.line if key else line
            elif isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
                node = node.value[part]
                line = node.start_mark.line
        return f"{self.path}:{(_line_of(node, near, self.text) or line) + 1}"

    def _at(self, item: Any, message: str) -> ConfigError:
        return ConfigError(f"{self.path}:{item.start_mark.line + 1}: {message}")

    def _check_size(self, text: str) -> None:
        """Refuses a file that is nested too deeply, or whose aliases expand too far."""
        # On the event stream, since composing a deeply nested file overflows libyaml's stack.
        anchors: dict[str | None, tuple[int, int, int]] = {}  # Values, characters and levels.
        open_collections: list[tuple[str | None, int, int]] = []
        deepest = [0]  # The deepest level reached inside each open collection.
        values = characters = 0
        for event in yaml.parse(text, Loader=_Loader):
            if isinstance(event, yaml.ScalarEvent):
                values, characters = values + 1, characters + len(event.value)
                anchors[event.anchor] = (1, len(event.value), 0)
                if event.tag == "!":
                    raise self._at(event, "YAML drops a `!` that starts a value. Put the value in quotes.")
                continue
            if isinstance(event, yaml.AliasEvent):
                if any(anchor == event.anchor for anchor, _, _ in open_collections):
                    raise self._at(event, f"*{event.anchor} stands inside its own anchor; move it out.")
                more_values, more_characters, levels = anchors.get(event.anchor, (1, 0, 0))
                values, characters = values + more_values, characters + more_characters
                deepest[-1] = max(deepest[-1], len(open_collections) + levels)
            elif isinstance(event, yaml.CollectionStartEvent):
                open_collections.append((event.anchor, values, characters))
                deepest.append(len(open_collections))
                values += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, values_before, characters_before = open_collections.pop()
                depth = deepest.pop()
                anchors[anchor] = (
                    values - values_before,
                    characters - characters_before,
                    depth - len(open_collections),
                )
                deepest[-1] = max(deepest[-1], depth)
            if deepest[-1] > MAX_DEPTH:
                raise self._at(event, _TOO_DEEP)
            if values > MAX_VALUES:
                raise self._at(event, f"aliases expand to over {MAX_VALUES:,} values; use fewer of them.")
            if characters > MAX_CHARACTERS:
                raise self._at(
                    event, f"aliases expand to over {MAX_CHARACTERS >> 30} GiB; use fewer of them."
                )

    def _build(self, node: yaml.Node, null_is_text: bool = False, all_text: bool = False) -> Any:
        if not node.tag.startswith("tag:yaml.org,2002:"):
            raise self._at(node, f"YAML reads '{node.tag}' as a tag. Put the value in quotes.")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") and not (null_is_text and node.value) else node.value
        # An alias shares what its anchor has built, so nobody may change `data`.
        if (key := (id(node), all_text)) not in self._built:
            if isinstance(node, yaml.MappingNode):
                self._built[key] = self._build_mapping(node, all_text)
            else:
                # In a list of arguments, `null` and `~` are words like any other.
                self._built[key] = [self._build(item, null_is_text=True) for item in node.value]
        return self._built[key]

    def _build_mapping(self, node: yaml.MappingNode, all_text: bool) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if _is_placeholder(key):
                raise self._at(key, _QUOTE_PLACEHOLDER)
            if not isinstance(key, yaml.ScalarNode):
                raise self._at(key, "a key must be plain text. If this is a value, put it in quotes.")
            if _ODD_SPACE.match(key.value):
                raise self._at(key, _RETYPE_SPACE)
            if key.tag.endswith(":merge"):
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise self._at(key, "`<<` takes `key: value` pairs, or an alias of them.")
                    merged = self._build(source, all_text=all_text) | merged
            elif key.value in own:
                first = next(other for other, _ in node.value if other.value == key.value).start_mark.line + 1
                raise self._at(
                    key, f"the key '{key.value}' appears twice, first in line {first}; keep one of them."
                )
            else:
                own[key.value] = self._build(value, all_text, key.value in self._all_text_under)
        return merged | own if merged else own

    def _explain_syntax(self, error: yaml.YAMLError, text: str) -> str:
        if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
            return f"{self.path}: this is not a text file ({str(error).splitlines()[0]}). Save it as UTF-8."
        number = error.problem_mark.line
        line = "".join(text.split("\n")[number : number + 1])
        # YAML takes a no-break space for a letter, and often trips only on a later line.
        if (odd := _ODD_SPACE.search(text)) and (at := text.count("\n", 0, odd.start())) <= number:
            return f"{self.path}:{at + 1}: {_RETYPE_SPACE}"
        if "nesting depth" in (error.problem or ""):  # Newer releases of libyaml stop before we do.
            return f"{self.path}:{number + 1}: {_TOO_DEEP}"
        if line.startswith("```"):
            remedy = "Remove the ``` lines, which belong to Markdown."
        elif text.startswith("{\\rtf"):
            remedy = "It is rich text; save it as plain text."
        elif "\t" in line:
            remedy = "Indent with spaces, not tabs."
        elif "{{" in line and not {'"', "'"} & set(line.partition("{{")[0]):
            remedy = _QUOTE_PLACEHOLDER
        elif "escape" in (error.problem or ""):
            remedy = (
                "In double quotes a backslash is special. Use 'single quotes', as for a regular expression."
            )
        elif "single document" in (error.context or ""):
            return f"{self.path}:{number + 1}: a second document starts here. Remove the `---` line."
        else:
            remedy = "Check the indentation, and quote values that have `: ` or start with a symbol."
        began = error.context_mark.line if error.context_mark else number
        context = f" ({error.context} from line {began + 1})" if began != number else ""
        return f"{self.path}:{number + 1}: this is not valid YAML: {error.problem}{context}. {remedy}"


def _pairs(node: yaml.MappingNode) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    """Yields a mapping's own pairs, and then those that `<<` brings in."""
    yield from node.value
    for key, value in node.value:
        if key.tag.endswith(":merge"):
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                yield from _pairs(source)


def _line_of(node: yaml.Node | None, near: str, text: str) -> int | None:
    if not (near and isinstance(node, yaml.ScalarNode)):
        return None
    first = node.start_mark.line
    lines = text.split("\n")[first : node.end_mark.line + 1]
    return next((number for number, line in enumerate(lines, first) if near in line), None)


def _is_placeholder(node: yaml.Node) -> bool:
    """Returns whether a key comes from an unquoted placeholder.

    YAML reads a bare {{name}} as a mapping whose key is a mapping.
    """
    return isinstance(node, yaml.MappingNode) and bool(node.flow_style) and len(node.value) == 1
