"""Makes calls and tasks come after futures: those among their arguments, and those in their `after`."""

import re
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import replace as revised
from typing import Any

from msgspec.structs import replace

from ensemble import states
from ensemble.client.executor.batches import CallKind
from ensemble.client.executor.callrun import CallRun, cannot_store
from ensemble.client.executor.futures import CallFuture, TaskFuture, Upstream
from ensemble.client.python.sendable import Unsendable
from ensemble.exceptions import EnTKTypeError, EnTKValueError
from ensemble.functions import packing
from ensemble.model.graph import group_name
from ensemble.model.task import Dependency
from ensemble.text import count
from ensemble.workflow.after import Wanted, count_of
from ensemble.workflow.task import Task
from resource_configs.mistakes import short_repr

_MAY_HOLD_FUTURES = ("function", "args", "kwargs", "after", "metadata")
_FUTURE_AS_TEXT = re.compile(r"<\w*Future at 0x")


def with_arguments(
    run: CallRun,
    kind: CallKind,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    unchanged: packing.Unchanged | None = None,
    sender: Task | None = None,
) -> tuple[CallKind, str]:
    """Packs a call's arguments, and returns them after its kind. That is another one if futures are among them."""
    passed: dict[Upstream, None] = {}

    def reduce(future: Future[Any]) -> Any:
        if not (isinstance(future, CallFuture) and future.run is run):
            raise Unsendable("it holds a future that is not of this Executor. Pass future.result() instead.")
        passed[future.upstream] = None
        if isinstance(future, TaskFuture):
            return packing.result_of, (future.uid, type(future.task), _when_done(future.task))
        return packing.result_of, (future.uid,)

    try:
        packed = run.calls.arguments(args, kwargs, unchanged, sender, reduce)
    except OSError as error:
        raise cannot_store(error) from None
    if passed and kind.template.at_least is not None:
        raise EnTKValueError(
            f"{kind.label}: after_at_least does not go with futures among the arguments, since one that fails has "
            "no result to pass. Give them only in `after`, and read $ENSEMBLE_AFTER."
        )
    return _coming_after(kind, passed, implied=True, passed=True) if passed else kind, packed


def resolved(run: CallRun, kind: CallKind, owner: str) -> CallKind:
    """Returns a kind whose task has just been compiled, with its `after` and `after_at_least` resolved."""
    if not kind.template.after:
        return kind
    [wanted] = kind.template.after
    assert isinstance(wanted, Wanted), "nothing has linked it yet"
    awaited = dict.fromkeys(_upstream_of(run, entry, owner) for entry in wanted.entries.items)
    try:
        at_least = None if wanted.at_least is None else count_of(wanted.at_least, len(awaited))
    except ValueError as error:
        raise EnTKValueError(f"{owner}: after_at_least: {error}") from None
    plain = revised(kind, template=replace(kind.template, after=(), at_least=at_least))
    return _coming_after(plain, awaited)


def after_its_inputs(run: CallRun, kind: CallKind) -> CallKind:
    """Returns a kind that also comes after the tasks from whose sandboxes it stages its inputs."""
    if run.session is None or kind.template.at_least is not None:
        return kind
    shared = f"{run.session.shared}/"
    paths = (each.source.path for each in kind.template.inputs)
    uids = (path.removeprefix(shared).partition("/")[0] for path in paths if path.startswith(shared))
    makers = dict.fromkeys(run.tasks[uid] for uid in uids if uid in run.tasks)
    return _coming_after(kind, makers, implied=True) if makers else kind


def refuse_futures_as_text(task: Task) -> None:
    """Refuses a task that has a future where its program would get nothing but the future's `repr`."""
    for key, value in Task.as_dict(task).items():
        if value and key not in _MAY_HOLD_FUTURES and _FUTURE_AS_TEXT.search(repr(value)):
            raise EnTKTypeError(
                f"{task.luid}: {key}: a future cannot be part of a command. Use its result(), or submit a function "
                "that takes the future. To wait for it, put it in `after`."
            )


def _upstream_of(run: CallRun, entry: object, owner: str) -> Upstream:
    if isinstance(entry, CallFuture) and entry.run is run:
        return entry.upstream
    if isinstance(entry, Task) and (upstream := run.tasks.get(entry.uid)):
        return upstream
    name = entry.luid if isinstance(entry, Task) else short_repr(entry)
    raise EnTKTypeError(
        f"{owner}: after: {name} is neither a future of this Executor nor a task that has been "
        "submitted to it. Submit that first, and give its future."
    )


def _coming_after(
    kind: CallKind, awaited: Collection[Upstream], implied: bool = False, passed: bool = False
) -> CallKind:
    uids = tuple(each.uid for each in awaited)
    group, written = group_name(uids), uids[0] if len(uids) == 1 else count(len(uids), "future")
    after = *kind.template.after, Dependency(group, written, implied, passed)
    return revised(
        kind,
        template=replace(kind.template, after=after),
        awaited=(*kind.awaited, *awaited),
        groups={**kind.groups, group: uids} if len(uids) > 1 else kind.groups,
    )


def _when_done(task: Task) -> dict[str, object]:
    """Returns a task's attributes as they will be, but for its function and for what only its end tells."""
    fields = {key: value for key, value in dict(vars(task)).items() if key != "_ens_result"}
    history = [*(state for state in task.state_history if state != states.DONE), states.DONE]
    done = {"state": states.DONE, "state_history": history, "rts_uid": task.uid}
    return fields | done | {"function": None, "args": (), "kwargs": {}}
