"""Says whether two versions of a task do the same work. What a task asks for, and its limits, do not count."""

from collections import Counter
from collections.abc import Callable
from posixpath import basename

from msgspec.structs import replace

from ensemble.model.task import TaskSpec, Transfer


def _commands(task: TaskSpec) -> object:
    # Groups of ranks that run the same differ only in their resources. A call's command is only the interpreter.
    return (
        None
        if task.call
        else (task.recipe.prefix, [*dict.fromkeys(p.executable for p in task.recipe.programs)])
    )


def _arguments(task: TaskSpec) -> object:
    if task.call:
        return task.call.given or task.call.arguments
    return [*dict.fromkeys(p.arguments for p in task.recipe.programs)]


def _environment(task: TaskSpec) -> object:
    recipe = task.recipe
    return {frozenset(dict(recipe.environment + program.environment).items()) for program in recipe.programs}


def _steps(task: TaskSpec) -> object:
    recipe = task.recipe
    return recipe.pre_launch, recipe.pre_exec, recipe.post_exec, recipe.post_launch


def _staged(transfer: Transfer) -> object:
    # A template's source in the session changes with its content, which is compared as a file's.
    return (transfer.filling.path, transfer.target) if transfer.filling else transfer


def _template_values(old: TaskSpec, new: TaskSpec) -> str | None:
    """Returns words for a placeholder that both versions of a template have, and that has another value now."""
    before = {each.filling.path: dict(each.filling.values) for each in old.inputs if each.filling}
    for filling in filter(None, (each.filling for each in new.inputs)):
        for name, value in filling.values:
            if before[filling.path].get(name, value) != value:
                return f"{{{{{name}}}}} in {basename(filling.path)}"
    return None


def without_digests(task: TaskSpec) -> TaskSpec:
    return replace(task, call=replace(task.call, code="", given="")) if task.call else task


def place_of_files(task: TaskSpec) -> object:
    return task.sandbox, task.logged, task.workdir, task.stdout, task.stderr


_ASPECTS: dict[str, Callable[[TaskSpec], object]] = {
    "its command": _commands,
    "its function": lambda task: task.call and task.call.code,
    "its arguments": _arguments,
    "its Python environment": lambda task: task.python_env,
    "its environment": _environment,
    "its steps": _steps,
    "its input staging": lambda task: Counter(map(_staged, task.inputs)),
    "its output staging": lambda task: Counter(task.outputs),
    "the place of its files": place_of_files,
}


def what_differs(old: TaskSpec, new: TaskSpec) -> str | None:
    """Returns words for the first thing that is different about a task's work, apart from what its files hold."""
    if old.call and not old.call.code:  # It is of format 1, which has only the pickles.
        new = without_digests(new)
    differing = (name for name, aspect in _ASPECTS.items() if aspect(old) != aspect(new))
    return next(differing, None) or _template_values(old, new)
