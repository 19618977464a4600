"""Reads a task's command for what it does other than it seems to, as in several ranks or behind a prefix."""

import re
from collections.abc import Iterator
from functools import lru_cache

from ensemble.model.task import TaskSpec
from ensemble.workflow.yaml.shellscan import ShellCommand, ends_in_prose, outline
from launch_methods.recipe import ForRank, Program, Recipe, texts_of
from launch_methods.shell import argument, export
from resource_configs.regexes import regex

_OF_THE_RANK = (
    r"\b(?:\w*RANK(?:ID)?|SLURM_(?:PROC|LOCAL)ID|FLUX_TASK_LOCAL_ID|ENSEMBLE_[CG]PUS|\w+_VISIBLE_DEVICES"
    r"|BASHPID|S?RANDOM|mktemp|uuidgen)\b|\$\$|\$\{\$\}"
)
_OF_THE_NODE = r"\b(?:ENSEMBLE_NODE|SLURMD_NODENAME|SLURM_NODEID|HOSTNAME|hostname|NODE_LFS_PATH|TMPDIR)\b"
_ASSIGNMENT = regex(r"""\b(\w+)=((?:\$\([^;\n]*\)|"[^"]*"|[^\s;&|])*)|\bprintf -v (\w+) ([^;&|\n]*)""")
_CHANGE_OF_DIRECTORY = regex(r"\b(?:cd|pushd) ([^;&|\n]*)")
_CONDITION = regex(
    r"(?:\b(?:el)?if +(?:! +)?)?(?<![^\s;&|({])(?:\[\[? |test |\(\(|case )[^;\n]*?(?:\]|\)\)|&&|\|\||;|\bin\b|$)",
    re.M,
)
_OPENS, _CLOSES = regex(r"^elif\b|\b(?:if|case)\b|\{\s"), regex(r"\b(?:fi|esac)\b|\s\}")
_NO_FILE = regex(r"/dev/(?!shm/).*|/proc/.*|[0-9]*-?|>\(.*", re.DOTALL)
_ABSOLUTE = regex(r"/|~|\$\{?\w*(?:SHARED|SANDBOX|HOME)\b")
_HAS_OUTPUT = regex(r">|\btee\b")

_IS_COMPOUND = regex(r"[;&|\n(`]")
# In `$(...)` these only compute an argument, which the host does as well.
_UTILITIES = frozenset(
    {"basename", "cat", "date", "dirname", "echo", "hostname", "printf", "pwd", "realpath", "seq"}
)

_AMPERSAND = regex(r"(?<![&<>|])&(?![&>])|\\.&")
_WAIT = regex(r"\bwait\b")
# These close a construct or end at once, so they give a background process no time.
_NO_WORK = frozenset({"done", "fi", "esac", "}", "disown", "echo", "printf", "exit"})


def file_of_all_ranks(task: TaskSpec) -> str | None:
    """Returns a file, as it is written, that several of the task's ranks each open anew for their output."""
    if task.shape.ranks == 1:
        return None
    recipe = task.recipe
    seen: set[str] = set()
    of_the_rank = _OF_THE_RANK + (f"|{_OF_THE_NODE}" if task.shape.ranks_per_node == 1 else "")
    for program, group in zip(recipe.programs, task.shape.groups, strict=True):
        text = f"{recipe.prefix} {text_of(program)}"
        if _HAS_OUTPUT.search(text):
            files = _common_files(text, _preparation(recipe, program), of_the_rank)
            own = {name for name, _ in program.environment}
            for file in files:
                if group.count > 1 or file in seen:
                    return file
            seen.update(file for file in files if own.isdisjoint(re.findall(r"\$\{?(\w+)", file)))
    return None


def compares_files(model: TaskSpec) -> bool:
    """Returns whether `file_of_all_ranks` compares the names of files, in which the digits of a value then count."""
    programs = model.recipe.programs
    return len(programs) > 1 and any(
        _HAS_OUTPUT.search(model.recipe.prefix + text_of(each)) for each in programs
    )


def outside_the_prefix(task: TaskSpec) -> str | None:
    """Returns the first part of the command that does not run under the task's prefix."""
    prefix = task.recipe.prefix.strip()
    # Such a prefix is a command that comes first, and nothing runs under it.
    if not prefix or prefix.endswith((";", "&&")):
        return None
    texts = filter(_IS_COMPOUND.search, map(text_of, task.recipe.programs))
    return next(filter(None, map(_later_command, texts)), None)


def lost_arguments(task: TaskSpec) -> str | None:
    """Returns the last line of a command that ends in a comment or a here-document, if arguments follow it."""
    for program in task.recipe.programs:
        text = program.executable.strip()
        if program.arguments and ("#" in text or "<<" in text) and ends_in_prose(text):
            return text.rpartition("\n")[2]
    return None


def left_in_the_background(task: TaskSpec) -> str | None:
    """Returns the line that puts the last part of a command in the background, if nothing waits for that."""
    recipe = task.recipe
    for program in recipe.programs:
        if _may_have_ampersand(program) and (line := _last_in_the_background(text_of(program))):
            return None if any(map(_WAIT.search, texts_of((*recipe.pre_exec, *recipe.post_exec)))) else line
    return None


def _may_have_ampersand(program: Program) -> bool:
    """Returns whether a command has an `&` that is no part of `&&` or of a redirection. It is a quick test."""
    return "&" in program.executable and _AMPERSAND.search(text_of(program)) is not None


@lru_cache(maxsize=256)
def _last_in_the_background(text: str) -> str | None:
    found = outline(text)

    def is_last(at: int) -> bool:
        # A substitution lasts until all that it has started have closed their output.
        return not any(begin <= at < end for begin, end in found.substitutions) and all(
            call[0].text in _NO_WORK for start, call, _ in found.commands if call and start > at
        )

    if any(call and call[0].text == "trap" for _, call, _ in found.commands) and _WAIT.search(text):
        return None
    if found.ampersands and is_last(at := found.ampersands[-1]):
        return text[: at + 1].rpartition("\n")[2].strip()
    inner = (_last_in_the_background(code) for start, code in found.code if is_last(start))
    return next(filter(None, inner), None)


def text_of(program: Program) -> str:
    """Returns a program's command with its arguments, as shell text."""
    return " ".join([program.executable.strip(), *map(argument, program.arguments)])


def _preparation(recipe: Recipe, program: Program) -> str:
    """Returns what each rank's shell does before the command.

    An entry for one rank is marked as depending on the rank.
    """
    lines = [export(*pair) for pair in recipe.environment + program.environment]
    for entry in recipe.pre_exec:
        if isinstance(entry, ForRank):
            lines.append(re.sub(r"\b(\w+=|cd |pushd )", r"\1${RANK}", entry.text))
        elif recipe.exec_scope == "rank":
            lines.append(entry)
    return "\n".join([*lines, ""])


@lru_cache(maxsize=256)
def _common_files(text: str, preparation: str, of_the_rank: str) -> tuple[str, ...]:
    """Returns the files that the text overwrites whichever rank runs it.

    `of_the_rank` matches what differs between them.
    """
    marker = re.compile(of_the_rank)
    variables: set[str] = set()

    def differs(part: str) -> bool:
        names = re.findall(r"\w+" if "((" in part else r"\$\{?(\w+)", part)
        return marker.search(part) is not None or not variables.isdisjoint(names)

    for assignment in _ASSIGNMENT.finditer(preparation + text):
        name, value = assignment.group(1, 2) if assignment[1] else assignment.group(3, 4)
        if differs(value):
            variables.add(name)
    moves = (each for each in _CHANGE_OF_DIRECTORY.finditer(preparation + text) if differs(each[1]))
    moved_at = next((each.start() - len(preparation) for each in moves), len(text))
    conditions = [each.start() for each in _CONDITION.finditer(text) if differs(each[0])]

    def is_conditional(at: int) -> bool:
        return any(_still_decides(text[start:at]) for start in reversed(conditions) if start < at)

    found, files = outline(text), []
    for command in found.commands:
        for file in _overwritten(command):
            has_moved = moved_at < command.start and not _ABSOLUTE.match(file)
            if not (_NO_FILE.fullmatch(file) or differs(file) or has_moved or is_conditional(command.start)):
                files.append(file)
    for start, code in found.code:
        # Its parameters may hand the rank on.
        inner = of_the_rank + (r"|\$\{?[0-9]" if differs(text[start + len(code) :]) else "")
        if not is_conditional(start):
            files += _common_files(code, f"{preparation}{text[:start]}\n", inner)
    return tuple(files)


def _overwritten(command: ShellCommand) -> Iterator[str]:
    yield from (word.text for word in command.outputs)
    name, *arguments = [word.text for word in command.call] or [""]
    if name == "tee" and not any(re.match(r"-\w*a|--append", each) for each in arguments):
        yield from (each for each in arguments if not each.startswith("-"))


def _still_decides(since: str) -> bool:
    """Returns whether the condition with which a text begins decides if the command after that text runs."""
    is_open = len(_OPENS.findall(since)) > len(_CLOSES.findall(since))
    return is_open or not re.search(r"[;\n]", since) or re.search(r"\bexit\b", since) is not None


@lru_cache(maxsize=256)
def _later_command(text: str) -> str | None:
    found = outline(text := f"prefix {text}")
    for start, call, _ in found.commands:
        is_substituted = any(begin <= start < end for begin, end in found.substitutions)
        if start and call and call[0].text not in (_UTILITIES if is_substituted else {"tee"}):
            return text[call[0].start : call[-1].end]
    return None
