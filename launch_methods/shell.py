"""Turns users' text into bash source, with only the meaning that they gave it."""

import re
from collections.abc import Iterable
from shlex import join, quote

from launch_methods.recipe import Part, Word
from resource_configs.regexes import regex

__all__ = ["argument", "comment", "export", "indent", "join", "quote"]

OPERATORS = frozenset({">", ">>", "<", "2>", "2>&1", "|", "&&", "||"})
# Bash's own words. `true`, `false` and `echo` are programs too, and do the same.
BUILTINS = frozenset(
    ". alias bg bind break builtin caller case cd command compgen complete compopt continue coproc declare dirs "  # noqa: SIM905
    "disown do done elif else enable esac eval exec exit export fc fg fi for function getopts hash help history "
    "if in jobs kill let local logout mapfile popd printf pushd pwd read readarray readonly return rp_sync_ranks "
    "select set shift shopt source suspend test then time times trap type typeset ulimit umask unalias unset "
    "until wait while".split()
)
SOURCES_A_FILE = regex(r"""(?<![^\s;&|(){`'"])(?:source|\.)[ \t]+[^\s;&|)]""")
_MORE_FOLLOWS = regex(r"[^;&|\n]*(?:&&|;|\n)\s*(?!(?:else|elif|fi|esac|done|exit)\b)[^\s#;)}]")
# `$_` is always set in bash, and never what a Perl one-liner means.
_VARIABLE = regex(r"\$(?:((?:[A-Za-z]|_\w)\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)


def argument(word: Word) -> str:
    """Returns shell text for one argument, or an operator. A variable that is not set stays as it was written."""
    return word if isinstance(word, str) and word in OPERATORS else _expandable(word, keep_unset=True)


def export(name: str, value: Word) -> str:
    """Returns the line that exports a variable.

    A variable that is not set expands to nothing, so that `/opt/lib:$LD_LIBRARY_PATH` works.
    """
    return f"export {name}={_expandable(value, keep_unset=False)}"


def sources_then_goes_on(text: str) -> bool:
    """Returns whether text sources files only to prepare for what follows, as in `source env.sh && solve`."""
    ends = [found.end() for found in SOURCES_A_FILE.finditer(text)]
    return bool(ends) and all(_MORE_FOLLOWS.match(text, end) for end in ends)


def comment(text: str) -> str:
    return "# " + "".join(character if character.isprintable() else " " for character in text)


def indent(lines: Iterable[str]) -> list[str]:
    """Indents shell lines.

    Only the start of each entry moves: a line break inside one belongs to the user's text.
    """
    return ["    " + line for line in lines]


def _expandable(word: Word, keep_unset: bool) -> str:
    pieces = []
    parts = (Part(word, literal=False),) if isinstance(word, str) else word
    for part in parts:
        if part.literal:
            if part.text:
                pieces.append(_literal(part.text))
            continue
        done = 0
        for match in _VARIABLE.finditer(part.text):
            written = "\\" + match[0].replace("}", "\\}") if keep_unset else ""
            if match.start() > done:
                pieces.append(_literal(part.text[done : match.start()]))
            pieces.append(f'"${{{match[1] or match[2]}-{written}}}"')
            done = match.end()
        if done < len(part.text):
            pieces.append(_literal(part.text[done:]))
    return "".join(pieces) or "''"


def _literal(text: str) -> str:
    # After an operator, a bare `A=1` would be an assignment.
    return f"'{text}'" if re.fullmatch(r"\w+=[^']*", text) else quote(text)
