"""Prepares a task of one rank for its node's worker, which pins it, sets its variables and enters its directory.

A plain `command` then needs no shell. For any other, the worker starts the script of `lone_rank`.
"""

import re
from functools import lru_cache

from msgspec import Struct

from launch_methods import environment, lone_rank
from launch_methods.base import Site
from launch_methods.layout import Slot
from launch_methods.recipe import Recipe, Word
from launch_methods.shell import BUILTINS, OPERATORS
from resource_configs.idlist import format_ids

_PLAIN = re.compile(r"[\w./+-]+(?: +[\w./+=:,@%-]+)*")
# Bash gives some names in /dev a meaning of its own.
_REDIRECTION = re.compile(r" +(>>?) *(/dev/null|(?!/dev/)[\w./+=:,@%-]+)( +2>&1)?")
# A script has something to say about each of these.
_SPECIAL_VARIABLE = re.compile(rf"{environment.GPU_SETTINGS}|PATH|BASH.*|SHARED")


Redirection = tuple[str, str, bool]
"""`>` or `>>`, the file that takes stdout, and whether stderr goes there too."""


class DirectCommand(Struct, gc=False):
    argv: list[str]
    environment: dict[str, str]
    text: str
    """The executable as it was written, if that has blanks: it may be the name of a file."""
    redirection: Redirection | None


class DirectPlace(Struct, frozen=True):
    """A slot, in the form in which a worker applies it."""

    pin: tuple[int, ...]
    variables: dict[str, str]
    if_pinned: dict[str, str]
    unset: tuple[str, ...]
    listed: str
    """The variable, if any, whose value in `variables` is positions in the list that the worker was given."""
    gpu_variable: str
    mask: str
    """`pin`, as Linux writes it."""
    shell: str
    """The lines of a script that depend on the slot."""


def command(recipe: Recipe) -> DirectCommand | None:
    """Returns the command of a task of one rank, or None if it needs a shell."""
    program = recipe.programs[0]
    if recipe.needs_wrapper or (parsed := _parsed(program.executable.strip())) is None:
        return None
    words, redirection = parsed
    argv = list(words)
    for word in program.arguments:
        if word in OPERATORS:
            return None
        text = word if isinstance(word, str) and "$" not in word else _plain(word)
        if text is None:
            return None
        argv.append(text)
    own = {}
    for name, value in recipe.environment + program.environment:
        if _SPECIAL_VARIABLE.fullmatch(name) or (text := _plain(value)) is None:
            return None
        own[name] = text
    if argv[0] in ("echo", "true", "false") and argv[1:] in (["--help"], ["--version"]):
        return None
    return DirectCommand(
        argv, own, program.executable.strip() if redirection or words[1:] else "", redirection
    )


def traits(recipe: Recipe) -> tuple[int, bool, str]:
    """Returns all that a `place` depends on, besides the slot."""
    return recipe.programs[0].threads, recipe.openmp, recipe.gpu_visibility


def place(recipe: Recipe, site: Site, node: str, slot: Slot) -> DirectPlace:
    """Returns the pinning and the variables that the wrapper would give a rank in this slot."""
    settings, topology = site.settings, site.nodes[node]
    variables = environment.variables(
        cpus=",".join(map(str, slot.cpus)),
        gpus=",".join(map(str, slot.gpus)),
        threads=str(environment.threads(recipe, slot)),
    )
    binding = environment.OPENMP_BINDING if recipe.openmp else {}
    unset = list(binding)
    listed = ""
    if variable := environment.gpu_variable(recipe, site):
        ids = [gpu.id for gpu in topology.gpus]
        devices = slot.gpus if settings.gpu_numbering == "node" else map(ids.index, slot.gpus)
        variables |= {variable: ",".join(map(str, devices)), **environment.gpu_order(variable, topology)}
        unset += environment.RIVAL_VARIABLES.get(variable, ())
        listed = variable if settings.gpu_numbering == "launcher" else ""
        if variable == environment.LEVEL_ZERO_VARIABLE and not slot.gpus:
            variables |= {variable: environment.NO_LEVEL_ZERO_DEVICE, **environment.without_gpus(variable)}
            listed = ""
    pin = slot.cpus if settings.pin else ()
    shell = lone_rank.after_steps(recipe, site, node, slot)
    return DirectPlace(pin, variables, binding, tuple(unset), listed, variable or "", format_ids(pin), shell)


@lru_cache(maxsize=1024)
def _parsed(executable: str) -> tuple[tuple[str, ...], Redirection | None] | None:
    """Returns the words of a plain command and the redirection that ends it, or None if it takes a shell."""
    if not (plain := _PLAIN.match(executable)) or (words := tuple(plain[0].split()))[0] in BUILTINS:
        return None
    if plain.end() == len(executable):
        return words, None
    found = _REDIRECTION.fullmatch(executable, plain.end())
    return found and (words, (found[1], found[2], bool(found[3])))


def _plain(word: Word) -> str | None:
    """Returns a word's text, or None if a shell would have to expand it."""
    if isinstance(word, str):
        return None if "$" in word else word
    if any("$" in part.text and not part.literal for part in word):
        return None
    return "".join(part.text for part in word)
