"""Reads the files of `templates`, and turns each entry into a transfer with the values that it needs."""

import hashlib
import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from posixpath import basename, join

from msgspec.structs import replace

from ensemble import paths
from ensemble.model.task import FilePlace, Filling, Transfer
from ensemble.session import stored_templates, templates
from ensemble.workflow import lookups, staging
from ensemble.workflow.fields import to_text
from ensemble.workflow.missing import no_such_file
from ensemble.workflow.yaml.placeholders import HERE, NAME, Piece, Value, parse_value
from resource_configs.errors import suggest

MAX_BYTES = 64 * 2**20


@dataclass(frozen=True, eq=False)
class TemplateFile:
    """Holds one version of a template."""

    digest: str
    stored_as: str
    """Its path in a session."""
    placeholders: dict[str, tuple[Value, int]]
    """By dotted name, each with its first line."""
    lines: list[list[Piece]]
    """Those that have placeholders."""


LOADED: dict[str, TemplateFile] = {}
"""All that this process has read, by `stored_as`."""
_by_status: dict[tuple[object, ...], TemplateFile] = {}


def transfer(entry: str, origin: str, values: Mapping[str, object], of_script: bool) -> Transfer:
    """Returns the transfer for an entry of `templates`. Raises ValueError, with the cause and the remedy."""
    parsed = staging.parse("templates", entry)
    if parsed.source.base != "origin":
        raise ValueError(
            f"{str(entry)!r}: a template is read before the queue, so it has to be a file of your own."
        )
    path = paths.normal(join(origin, parsed.source.path))
    target = parsed.target
    if target.base == "origin" or target.path.startswith("/"):
        written = paths.normal(join(origin, target.path))
        if path in (written, join(written, basename(path))):
            raise ValueError(f"the filled copy would replace the template {path}. Give it another name.")
    file, filled = load(path), []
    for name, (piece, line) in file.placeholders.items():
        try:
            own = {key: to_text(values[key]) for key in (piece.name, HERE) if key in values}
            filled.append((name, piece.among(own)))
        except KeyError:
            raise ValueError(f"{path}:{line}: {_without_value(piece, values, of_script)}") from None
        except ValueError as error:
            raise ValueError(f"{path}:{line}: the value for {piece.written} is unfit: {error}.") from None
    return replace(parsed, source=FilePlace("session", file.stored_as), filling=Filling(path, tuple(filled)))


def load(path: str) -> TemplateFile:
    """Returns the template at an absolute path, which is read again only if it has changed. Raises ValueError."""
    path = lookups.current.readable(path)
    try:
        status = os.stat(path)
        key = path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if key not in _by_status:
            file = _by_status[key] = _read(path, status)
            LOADED[file.stored_as] = file
    except FileNotFoundError:
        raise ValueError(no_such_file(path)) from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise ValueError(f"{path} begins as UTF-16, but is not. Save it as UTF-8.") from None
    return _by_status[key]


def _read(path: str, status: os.stat_result) -> TemplateFile:
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(
            f"{path} is no plain file. Upload a directory, and list each template in it by itself."
        )
    if status.st_size > MAX_BYTES:
        raise ValueError(f"{path} has over {MAX_BYTES >> 20} MiB. Upload what is fixed as a file of its own.")
    with open(path, "rb") as stream:
        data = stream.read()
    placeholders: dict[str, tuple[Value, int]] = {}
    lines: list[list[Piece]] = []
    for number, pieces in templates.lines_with_placeholders(data):
        for name in pieces[1::2]:
            if name not in placeholders:
                placeholders[name] = _value(name, f"{path}:{number}"), number
        lines.append([placeholders[piece][0] if index % 2 else piece for index, piece in enumerate(pieces)])
    digest, mode = hashlib.sha256(data).hexdigest(), status.st_mode & 0o775 | 0o600
    stored_as = (
        f"{stored_templates.FOLDER}/{digest[:24]}{'-x' if mode & stat.S_IXUSR else ''}/{basename(path)}"
    )
    stored_templates.CONTENTS[stored_as] = data, mode
    return TemplateFile(f"sha256:{digest}", stored_as, placeholders, lines)


def _value(name: str, place: str) -> Value:
    written = f"{{{{{name}}}}}"
    if ":" in name:
        raise ValueError(
            f"{place}: {written} does not work in a template. Bring the file with `link_input_data`."
        )
    try:
        return parse_value(name, written)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _without_value(piece: Value, values: Mapping[str, object], of_script: bool) -> str:
    known = [name for name in values if isinstance(name, str) and NAME.fullmatch(name)]
    source = "in the task's `metadata`" if of_script else "under `sweep` or `variables`"
    near = suggest(piece.name, known) if known else ""
    advice = f"Give it one {source}, or write {{{{{piece.written}}}}} for the text itself."
    return " ".join(filter(None, [f"{piece.written} has no value here.", near, advice]))
