"""Renders the part of the wrapper that finds and runs a program's command."""

import re
import shlex
from collections.abc import Sequence
from functools import lru_cache

from launch_methods.recipe import Program
from launch_methods.shell import BUILTINS, argument, quote, sources_then_goes_on
from resource_configs.regexes import regex

# Each search of PATH is a question to a file server for each directory. `hash` keeps its answer for the command.
_LOCATE = r"""_ens_locate() { # NAME; if that is a file here or beside the workflow, sets _ens_file to its path
    [[ $1 == *[/\ ]* ]] || ! { hash -- "$1" || type -- "$1"; } &>/dev/null || return 1
    for _ens_file in "$1" "$_ens_origin/$1"; do
        [[ -f $_ens_file ]] || { [[ $1 == /* ]] && return 1; continue; }
        [[ $_ens_file == /* || $_ens_file == ./* ]] || _ens_file=./$_ens_file
        printf -v _ens_file %q "$_ens_file"
        return 0
    done
    return 1
}"""

_VALUE = r"""(?:[^\s'"\\`;&|<>()]|'[^']*'|"(?:[^"\\]|\\.)*"|\\.|`[^`]*`|(?<=\$)\((?:[^()]|\([^()]*\))*\))*"""
_ASSIGNMENTS = regex(rf"(?:[A-Za-z_][A-Za-z0-9_]*={_VALUE}[ \t]+)*")
_PLAIN_WORD = regex(r"[\w./+-]+(?=\s|$)")
_QUOTED_WORD = regex(r"""(?:[\w./+-]|'[^']*'|"[^"$`\\]*")+(?=[\s;&|<>]|$)""")
_ONE_CALL = regex(r"(?:[^\n;&|()`#]|(?<=>)&)*")
_JOINING_OPERATORS = frozenset({"|", "&&", "||"})


def functions(origin: str) -> list[str]:
    """Returns the definitions that `lines` needs. They go before any text of the user's."""
    return [f"_ens_origin={quote(origin)} _ens_path=$PATH", _LOCATE]


def lines(program: Program, prefix: str, ignores_term: bool = False, exec_if: str = "") -> list[str]:
    """Returns the lines that run a program's command and leave its exit status in `_ens_code`.

    A command that is one call of a program replaces the shell if there is a test `exec_if`, and that succeeds.
    """
    exec_if = exec_if if _JOINING_OPERATORS.isdisjoint(program.arguments) else ""
    before, run, after = _around_arguments(program.executable, prefix, ignores_term, exec_if)
    arguments = "".join([" " + argument(word) for word in program.arguments])
    return [*before, f"{run}{_in_eval(arguments) if arguments else ''}{after}; _ens_code=$?"]


@lru_cache(maxsize=256)
def _around_arguments(
    executable: str, prefix: str, ignores_term: bool, exec_if: str
) -> tuple[Sequence[str], str, str]:
    """Returns the lines that come before the command's own, and the text before and after its arguments."""
    text = executable.strip()
    prefix = prefix.strip() + " " if prefix.strip() else ""
    # Behind a prefix, `NAME=value` would be taken for the program.
    rest = _ASSIGNMENTS.sub("", text, count=1)
    lead = text[: len(text) - len(rest)] + prefix
    found = [f"_ens_command={quote(lead + rest)}"]
    word = _PLAIN_WORD.match(rest)
    if word and not word[0].startswith("/"):
        found.append(_if_file(lead, word[0], rest[word.end() :]))
    if not word or word[0] != text:
        found.append(_if_file(prefix, text, ""))

    # `exec` would replace the wrapper, and nothing would be left to report a failure or run post_exec.
    needs_subshell = bool(re.search(r"\bexec\b", text)) or prefix.startswith("exec ")
    if sources_then_goes_on(prefix + text):
        # Only the wrapper's own shell learns that a file has ended it, and `interception` sees to `exec` there.
        found.append("_ens_goes_on=1")
        needs_subshell = bool(re.search(r"\bexec +[0-9]*[<>&{]", text))
    found += [
        "_ens_step='command' _ens_detail=''",
        '[[ ${PATH-} == "$_ens_path" ]] || _ens_detail="PATH=${PATH-}"',
    ]
    run = 'eval "$_ens_command"'
    if needs_subshell:
        # A subshell has no traps. Without one it would die of TERM, and the wrapper would not wait for the command.
        return found, f"({run}" if ignores_term else f"(trap 'exit 143' TERM; {run}", ")"
    if exec_if and word and not lead and word[0] not in BUILTINS and _ONE_CALL.fullmatch(text):
        found.append(_exec_if_program(word[0], exec_if))
    return found, run, ""


def _exec_if_program(name: str, test: str) -> str:
    """Returns the line that puts `exec` before the command, unless the shell is needed to run it."""
    tests = [] if "/" in name else [f"[[ ${{BASH_CMDS[{name}]-}} ]]"]
    tests += [f"! declare -F -- {name} >/dev/null", test]
    return f'if {" && ".join(tests)}; then _ens_command="exec $_ens_command"; fi'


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
