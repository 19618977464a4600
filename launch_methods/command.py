"""Renders the part of the wrapper that finds and runs a program's command."""

import re
import shlex

from launch_methods.recipe import Program
from launch_methods.shell import argument, quote, sources_then_goes_on

LOCATE = r"""_ens_locate() { # NAME; if that is a file here or beside the workflow, sets _ens_file to its path
    [[ $1 == */* ]] || ! type -- "$1" &>/dev/null || return 1
    for _ens_file in "$1" "$_ens_origin/$1"; do
        [[ -f $_ens_file ]] || continue
        [[ $_ens_file == /* || $_ens_file == ./* ]] || _ens_file=./$_ens_file
        printf -v _ens_file %q "$_ens_file"
        return 0
    done
    return 1
}"""

_VALUE = r"""(?:[^\s'"\\`;&|<>()]|'[^']*'|"(?:[^"\\]|\\.)*"|\\.|`[^`]*`|(?<=\$)\((?:[^()]|\([^()]*\))*\))*"""
_ASSIGNMENTS = re.compile(rf"(?:[A-Za-z_][A-Za-z0-9_]*={_VALUE}[ \t]+)*")
_PLAIN_WORD = re.compile(r"[\w./+-]+(?=\s|$)")
_QUOTED_WORD = re.compile(r"""(?:[\w./+-]|'[^']*'|"[^"$`\\]*")+(?=[\s;&|<>]|$)""")


def lines(program: Program, prefix: str, ignores_term: bool = False) -> list[str]:
    """Returns the lines that run a program's command and leave its exit status in `_ens_code`."""
    text = program.executable.strip()
    prefix = prefix.strip() + " " if prefix.strip() else ""
    # Behind a prefix, `NAME=value` would be taken for the program.
    rest = _ASSIGNMENTS.sub("", text, count=1)
    lead = text[: len(text) - len(rest)] + prefix
    found = [f"_ens_command={quote(lead + rest)}"]
    if (word := _PLAIN_WORD.match(rest)) and word[0] != text:
        found.append(_if_file(lead, word[0], rest[word.end() :]))
    found.append(_if_file(prefix, text, ""))

    arguments = "".join(" " + argument(word) for word in program.arguments)
    run = 'eval "$_ens_command"' + (_in_eval(arguments) if arguments else "")
    # `exec` would replace the wrapper, and nothing would be left to report a failure or run post_exec.
    needs_subshell = bool(re.search(r"\bexec\b", text)) or prefix.startswith("exec ")
    if sources_then_goes_on(prefix + text):
        # Only the wrapper's own shell learns that a file has ended it, and `interception` sees to `exec` there.
        found.append("_ens_goes_on=1")
        needs_subshell = bool(re.search(r"\bexec +[0-9]*[<>&{]", text))
    if needs_subshell:
        # A subshell has no traps. Without one it would die of TERM, and the wrapper would not wait for the command.
        run = f"({run})" if ignores_term else f"(trap 'exit 143' TERM; {run})"
    return [
        *found,
        "_ens_step='command' _ens_detail=''",
        '[[ ${PATH-} == "$_ens_path" ]] || _ens_detail="PATH=${PATH-}"',
        f"{run}; _ens_code=$?",
    ]


def file_names(executable: str) -> tuple[str, ...]:
    """Returns the names under which the wrapper looks for a file, with the one that wins first."""
    text = executable.strip()
    word = _PLAIN_WORD.match(_ASSIGNMENTS.sub("", text, count=1) if "=" in text else text)
    return (text, word[0]) if word and word[0] != text else (text,)


def first_word(executable: str) -> str:
    """Returns the name of the program that a command starts with; nothing if only a shell could tell it."""
    text = executable.lstrip()
    if word := _PLAIN_WORD.match(text):
        return word[0]
    word = _QUOTED_WORD.match(_ASSIGNMENTS.sub("", text, count=1))
    return "".join(shlex.split(word[0])) if word else ""


def _if_file(before: str, name: str, after: str) -> str:
    command = (quote(before) if before else "") + "$_ens_file" + (quote(after) if after else "")
    return f"if _ens_locate {quote(name)}; then _ens_command={command}; fi"


def _in_eval(source: str) -> str:
    if "'" in source and not re.search(r'["$`\\!]', source):
        return f'"{source}"'
    return quote(source)
