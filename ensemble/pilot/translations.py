"""Puts the messages of bash and the C library back into English, so that causes are found in any locale."""

import gettext
import os
import re
from functools import cache

from launch_methods.recipe import Recipe, texts_of
from resource_configs.regexes import regex

# Debian and Red Hat, Ubuntu, SUSE.
_CATALOGUES = ("/usr/share/locale", "/usr/share/locale-langpack", "/usr/share/locale-bundle")
_MESSAGES = {
    "bash": (
        "%s: command not found",
        "%s: cannot execute binary file",
        "%s: cannot execute: required file not found",
        "%s: %s: bad interpreter",
    ),
    "libc": (
        "No such file or directory",
        "Permission denied",
        "Is a directory",
        "Resource temporarily unavailable",
        "Too many open files",
    ),
}
_VARIABLES = ("LANGUAGE", "LC_ALL", "LC_MESSAGES", "LANG")
_ASSIGNMENT = regex(rf"""\b(?:{"|".join(_VARIABLES)})=["']?([\w.:@-]+)""")
_AROUND_THE_WORDS = regex(r"^.*%s\W*|[\s.。]+$")


def to_english(stderr: str, recipe: Recipe) -> str:
    """Returns a task's error output, with the messages that give a cause as they are in English."""
    for language in _languages(recipe):
        for translated, english in _translations(language).items():
            stderr = re.sub(rf"{re.escape(translated)}[.。]?", english, stderr)
    return stderr


def _languages(recipe: Recipe) -> list[str]:
    """Returns the languages that the job's environment and the task's own text name."""
    settings = [os.environ.get(name, "") for name in _VARIABLES]
    for name, value in recipe.environment:
        if name in _VARIABLES:
            settings.append(value if isinstance(value, str) else "".join(part.text for part in value))
    for text in (*recipe.pre_launch, *texts_of(recipe.pre_exec), *recipe.commands):
        settings += _ASSIGNMENT.findall(text)
    return sorted({language for setting in settings for language in setting.split(":") if language})


@cache
def _translations(language: str) -> dict[str, str]:
    found = {}
    for directory in _CATALOGUES:
        for domain, messages in _MESSAGES.items():
            try:
                catalogue = gettext.translation(domain, directory, [language])
            except (OSError, ValueError):
                continue
            for message in messages:
                translated, english = (
                    _AROUND_THE_WORDS.sub("", text) for text in (catalogue.gettext(message), message)
                )
                if translated and translated != english:
                    found[translated] = english
    return found
