"""Expands `$SHARED` and `~` at the start of a task's `sandbox`, `workdir`, `stdout` and `stderr`."""

import os
from posixpath import join, normpath, relpath

from ensemble import paths
from resource_configs.regexes import regex

SHARED = regex(r"\$(SHARED|ENSEMBLE_SHARED|\{SHARED\}|\{ENSEMBLE_SHARED\})(/|$)")
OWN_SANDBOX = regex(r"\$(ENSEMBLE_SANDBOX|\{ENSEMBLE_SANDBOX\})/+")
_VARIABLE = regex(r"\$([A-Za-z_]\w*|\{\w+\})")


def sandbox(text: str) -> str:
    """Returns a sandbox's path: absolute, or from the shared directory. Raises ValueError, with the remedy."""
    if shared := SHARED.match(text):
        return text[shared.end() :].lstrip("/") or "."
    return _without_variables(text)


def workdir(text: str, origin: str) -> str:
    """Returns a working directory: absolute, or from the shared directory. Raises ValueError, with the remedy."""
    return sandbox(text) if SHARED.match(text) else _on_users_side(text, origin)


def input_file(text: str, origin: str) -> str:
    """Returns the absolute path of an entry of `depends_on_files`. Raises ValueError, with the remedy."""
    if not text.strip():
        raise ValueError("an entry is empty. Name a file, or remove the entry.")
    if SHARED.match(text):
        raise ValueError(f"{text!r} is in the session. Name the file of your own that it is a copy of.")
    return _on_users_side(text, origin)


def _on_users_side(text: str, origin: str) -> str:
    """Returns the absolute form of a path that starts from `origin`, or if that is empty from the current directory."""
    return paths.normal(join(origin, _without_variables(text)))


def output_file(text: str, sandbox: str) -> str:
    """Returns an output file's path: absolute, or from `sandbox`, which is empty for the task's default one."""
    if own := OWN_SANDBOX.match(text):
        return text[own.end() :]
    if not (shared := SHARED.match(text)):
        return _without_variables(text)
    if normpath(sandbox).partition("/")[0] in ("", ".."):
        raise ValueError("$SHARED cannot be used with a sandbox outside it. Give a path from the sandbox.")
    return join(relpath("/shared", f"/shared/{sandbox or 'uid'}"), text[shared.end() :].lstrip("/"))


def _without_variables(text: str) -> str:
    # It could have one value here and another in the job, as TMPDIR has.
    if variable := _VARIABLE.match(text):
        raise ValueError(
            f"{variable[0]} is not expanded here; only $SHARED and ~ are. "
            "Give the path itself, or ./$... for a name that starts with `$`."
        )
    return os.path.expanduser(text)
