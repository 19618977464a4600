"""Renders the answers of `ensemble plan`."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence

import msgspec

from ensemble.batch.registry import SYSTEMS
from ensemble.model.shape import WHOLE_GPU, RankShape
from ensemble.model.task import TaskSpec
from ensemble.text import count, printable
from ensemble.views import export, phrases, picture, plan_pools, selection
from ensemble.views.picture import WIDTH
from ensemble.views.planned import Pattern, Placed, Plan, by_node, node_hours
from resource_configs.idlist import format_ids

_KINDS_LISTED = 10
_ENTRIES_LISTED = 20
_COMMANDS_SHOWN = 3
_PICTURES_SHOWN = 4
_TASKS_DETAILED = 3
_TASKS_LISTED = 20


def select(plan: Plan, name: str | None) -> list[Placed]:
    if name is None:
        return plan.placed()
    chosen = {task.spec.uid for task in selection.select(plan.state, name, "plan")}
    return [placed for placed in plan.placed() if placed.uid in chosen]


def as_json(plan: Plan, chosen: Sequence[Placed]) -> Iterator[bytes]:
    """Yields the plan as JSON, in pieces, since the files of 10,000 tasks come to some 50 MB."""
    config = plan.config
    head: dict[str, object] = {
        "resource": config.resource,
        "nodes": config.job.nodes,
        "smt": config.job.smt or plan.node.threads_per_core,
        "walltime": config.job.minutes,
        "node_hours": plan.node_hours,
        "waves": len(plan.waves),
        "batch_script": plan.batch_script,
        "warnings": plan.warnings,
        "notes": plan.notes,
        "dependencies": [
            entry._asdict() | {"after": [each._asdict() for each in entry.after]}
            for entry in plan.entry_graph
        ],
    }
    if plan.pools:
        head |= plan_pools.as_json(plan)
    if plan.edit:
        head |= {"session": plan.edit.session, "removed": plan.edit.removed}
    yield msgspec.json.encode(head).removesuffix(b"}") + b',"tasks":['
    for number, placed in enumerate(chosen):
        job = plan.job_of(placed)
        launch = job.launch(placed)
        task = {
            "path": placed.task.path,
            "uid": placed.uid,
            "wave": placed.wave,
            "after": [dependency.written for dependency in placed.task.spec.after],
            "after_at_least": placed.task.spec.at_least,
            "launch_method": job.method_of(placed).name,
            "command": list(launch.command),
            "sandbox": placed.task.sandbox(plan.site.shared),
            "files": {path.rpartition("/")[2]: text for path, text in launch.files.items()},
            "ranks": export.ranks_as_json(placed.layout),
        }
        if plan.pools:
            task |= {"pool": placed.pool, "pools": [each.pool for each in plan.places[placed.uid]]}
        if plan.edit:
            kind, message = plan.edit.reasons.get(placed.uid, ("new", "a service starts with each job"))
            task["reason"] = {"kind": kind, "message": message}
        separator = b"," if number else b""
        yield separator + msgspec.json.encode(task)
    yield b"]}\n"


def overview(plan: Plan, everything: bool, colour: bool) -> str:
    if plan.edit and not plan.edit.reasons:
        return "\n".join([*plan.edit.lines, "No job would be submitted."])
    sections = [
        plan.edit.lines if plan.edit else [],
        *(_pools if plan.pools else _one_job)(plan, everything, colour),
        [line for note in plan.notes for line in _wrapped("note: ", note)],
        [line for warning in plan.warnings for line in _wrapped("warning: ", warning)],
        ["Nothing was submitted. --task NAME shows one task's ranks and launch files."],
    ]
    return phrases.paragraphs(sections)


def _one_job(plan: Plan, everything: bool, colour: bool) -> Iterator[list[str]]:
    groups = _by_kind(plan)
    yield labelled(_facts(plan))
    yield _kinds(groups, everything)
    yield _dependencies(plan, everything)
    yield from _launches(plan, groups, everything, colour)


def _pools(plan: Plan, everything: bool, colour: bool) -> Iterator[list[str]]:
    yield labelled(plan_pools.facts(plan))
    yield plan_pools.table(plan)
    yield plan_pools.first_jobs(plan, everything)
    yield _dependencies(plan, everything)
    for name, job in plan.pools.items():
        if groups := _by_kind(job):
            facts = dict(_facts(job))
            waves = "all at once" if len(job.waves) == 1 else f"in {len(job.waves):,} waves"
            tasks = (
                f"{len(job.state.tasks):,} may go here; one job of the largest size would run them {waves}"
            )
            rows = [("Resource", facts["Resource"]), ("Node", facts["Node"]), ("Tasks", tasks)]
            yield labelled([("Pool", name), *rows] if name else rows)
            yield _kinds(groups, everything)
            yield from _launches(job, groups, everything, colour)
        else:
            yield [
                f"Batch script of the pool {name}:" if name else "Batch script:",
                *_quoted(job.batch_script),
            ]


def _by_kind(plan: Plan) -> list[list[Placed]]:
    kinds: dict[object, list[Placed]] = {}
    for placed in plan.placed():
        kinds.setdefault(placed.shape, []).append(placed)
    return list(kinds.values())


def _launches(
    plan: Plan, groups: Sequence[Sequence[Placed]], everything: bool, colour: bool
) -> Iterator[list[str]]:
    yield ["Batch script:", *_quoted(plan.batch_script)]
    yield _commands(plan, groups, everything)
    yield from _pictures(plan, plan.patterns, everything, colour)


def details(plan: Plan, chosen: Sequence[Placed], everything: bool, colour: bool) -> str:
    if len(chosen) <= _TASKS_DETAILED or everything:
        sections = [section for placed in chosen for section in _task(plan.job_of(placed), placed, colour)]
        return "\n\n".join("\n".join(section) for section in sections)
    rows = [(picture.tail(p.task.path, 56), p.task.spec.uid, str(p.wave)) for p in chosen[:_TASKS_LISTED]]
    more = [f"... and {len(chosen) - len(rows):,} more."] if len(chosen) > len(rows) else []
    hint = "Name one of these, by its path or its uid, or add --all."
    return "\n".join([*phrases.table([("TASK", "UID", "WAVE"), *rows]), *more, "", hint])


def labelled(rows: Sequence[tuple[str, str]]) -> list[str]:
    """Lays out two columns, of which the second is wrapped."""
    margin = 2 + max(len(label) for label, _ in rows)
    return [line for label, text in rows for line in _wrapped(label.ljust(margin), text, margin)]


def _wrapped(start: str, text: str, margin: int = 2) -> list[str]:
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=start,
        subsequent_indent=" " * margin,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _quoted(text: str) -> list[str]:
    return [f"  {line}".rstrip() for line in printable(text).splitlines()]


def _facts(plan: Plan) -> list[tuple[str, str]]:
    job, node, waves = plan.config.job, plan.node, len(plan.waves)
    size = count(job.nodes, "shared node" if job.part else "node") + (
        f" for {job.minutes:,} min" if job.minutes else ""
    )
    size += "" if plan.node_hours is None else f": up to {node_hours(plan.node_hours)}"
    order = "all at once" if waves == 1 else f"in {waves:,} waves if all take equally long"
    if waves > 1 and job.minutes:
        order += f", which leaves a wave {round(job.minutes / waves, 2):,g} min"
    supply = job.nodes * waves
    use = f"{_percent(sum(use.cores for use in plan.uses), supply * len(node.usable_cores))} of the cores"
    if node.gpus:
        use += f" and {_percent(sum(use.gpus for use in plan.uses), supply * len(node.gpus))} of the GPUs"
    system = "no batch system" if plan.is_local else SYSTEMS[job.system].title
    return [
        ("Resource", f"{plan.config.resource} ({system}, {plan.method.name})"),
        ("Job", size),
        ("Node", f"{picture.describe(node)}; SMT {job.smt or node.threads_per_core}"),
        ("Tasks", f"{len(plan.state.tasks):,}, {order}"),
        ("In use", use + (", on average over the waves" if waves > 1 else "")),
    ]


def _percent(part: int, whole: int) -> str:
    """Formats a share as a percentage. Rounding must not hide that something is idle, or that something is used."""
    if 0 < part < whole:
        return f"{min(99, max(1, round(100 * part / whole)))}%"
    return f"{100 * part // whole}%"


def _kinds(groups: Sequence[Sequence[Placed]], everything: bool) -> list[str]:
    rows = [("TASKS", "RANKS", "NODES", "EACH RANK", "WAVES", "FIRST OF THEM")]
    for group in groups if everything else groups[:_KINDS_LISTED]:
        shape = group[0].shape
        nodes = _span([sum(len(run.nodes) for run in placed.layout.runs) for placed in group])
        each = _needs(shape.groups[0]) if len(shape.groups) == 1 else count(len(shape.groups), "group")
        waves = _span([placed.wave for placed in group])
        rows.append((f"{len(group):,}", f"{shape.ranks:,}", nodes, each, waves, group[0].task.path))
    room = max(20, WIDTH - sum(2 + max(map(len, column)) for column in list(zip(*rows, strict=True))[:-1]))
    lines = phrases.table([(*row[:-1], picture.tail(row[-1], room)) for row in rows])
    more = len(groups) + 1 - len(rows)
    return lines + ([f"... and {count(more, 'more kind')} of task; --all lists them."] if more else [])


def _dependencies(plan: Plan, everything: bool) -> list[str]:
    shown = plan.entry_graph if everything else plan.entry_graph[:_ENTRIES_LISTED]
    lines = ["Dependencies:"] if shown else []
    for entry in shown:
        awaited = [f"{each.pattern} ({each.tasks:,})" for each in entry.after]
        if len(awaited) > _ENTRIES_LISTED and not everything:
            awaited[_ENTRIES_LISTED:] = ["..."]
        lines += _wrapped("  ", f"{entry.entry} ({entry.tasks:,}) after {', '.join(awaited)}", margin=4)
    more = len(plan.entry_graph) - len(shown)
    return lines + ([f"  ... and {more:,} more; --all lists them."] if more else [])


def _after(task: TaskSpec) -> list[tuple[str, str]]:
    needed = "" if task.at_least is None else f"; {task.at_least:,} of them must be done"
    return [("After", ", ".join(each.written for each in task.after) + needed)] if task.after else []


def _span(numbers: Sequence[int]) -> str:
    return "-".join(str(number) for number in sorted({min(numbers), max(numbers)}))


def _needs(rank: RankShape) -> str:
    cpus = count(rank.cores, "core") if rank.cores else count(rank.threads, "thread")
    gpus = f", {rank.gpus / WHOLE_GPU:.3g} GPU{'s' if rank.gpus > WHOLE_GPU else ''}" if rank.gpus else ""
    return cpus + gpus + (f", {rank.memory_mb:,} MB" if rank.memory_mb else "")


def _commands(plan: Plan, groups: Sequence[Sequence[Placed]], everything: bool) -> list[str]:
    firsts = sorted((group[0] for group in groups), key=lambda placed: not placed.shape.launched)
    return [
        line
        for placed in (firsts if everything else firsts[:_COMMANDS_SHOWN])
        for line in _command(plan, placed)
    ]


def _command(plan: Plan, placed: Placed) -> list[str]:
    lines = [""]
    for word in map(shlex.quote, plan.launch(placed).command):
        if lines[-1].strip() and len(lines[-1]) + len(word) > WIDTH - 5:
            lines[-1:] = [f"{lines[-1]}\\", "  "]
        lines[-1] += f"{word} "
    return [f"Launch of {picture.tail(placed.task.path, WIDTH - 11)}:", *_quoted("\n".join(lines))]


def _pictures(plan: Plan, patterns: Sequence[Pattern], everything: bool, colour: bool) -> Iterator[list[str]]:
    shown = patterns if everything else _patterns_to_draw(patterns)
    for pattern in shown:
        title = printable(pattern.node) + (f" in wave {pattern.wave:,}" if len(plan.waves) > 1 else "")
        if pattern.times > 1:
            until = f", up to wave {pattern.last_wave:,}" if pattern.last_wave > pattern.wave else ""
            title += f", and {pattern.times - 1:,} more like it{until}"
        yield [f"{title}:", *picture.draw(plan.node, pattern.tasks, colour)]
    more = len(patterns) - len(shown)
    yield [
        picture.key(),
        *([f"Nodes are filled in {count(more, 'more way')}; --all draws them."] if more else []),
    ]


def _patterns_to_draw(patterns: Sequence[Pattern]) -> list[Pattern]:
    """Chooses the patterns to draw: the commonest, but first those with a kind of task that no other has."""
    commonest = sorted(patterns, key=lambda pattern: -pattern.times)
    novel, seen = [], set[object]()
    for pattern in commonest:
        shapes = {on_node.task.spec.shape for on_node in pattern.tasks}
        if not shapes <= seen:
            novel.append(pattern)
            seen |= shapes
    chosen = list(dict.fromkeys(map(id, novel + commonest)))[:_PICTURES_SHOWN]
    return [pattern for pattern in patterns if id(pattern) in chosen]


def _task(plan: Plan, placed: Placed, colour: bool) -> Iterator[list[str]]:
    task, layout, wave, pool = placed.task, placed.layout, placed.wave, placed.pool
    yield labelled(
        [
            ("Task", f"{task.path} ({task.spec.uid})"),
            *([("Pool", pool)] if pool else []),
            ("Starts", f"in wave {wave:,} of {len(plan.waves):,}, through {plan.method_of(placed).name}"),
            *_after(task.spec),
            ("Sandbox", task.sandbox(plan.site.shared)),
            *([("Workdir", task.directory(plan.site.shared))] if task.spec.workdir else []),
        ]
    )
    rows = [
        (str(rank), printable(node), format_ids(slot.cpus), format_ids(slot.gpus) or "-")
        for rank, node, slot in layout.ranks()
    ]
    yield phrases.table([("RANK", "NODE", "CPUS", "GPUS"), *rows])
    patterns: dict[object, Pattern] = {}
    for name, on_node in by_node(placed):
        patterns.setdefault(on_node.slots, Pattern(name, wave, [on_node])).times += 1
    yield from _pictures(plan, list(patterns.values()), True, colour)
    yield _command(plan, placed)
    for path, text in plan.launch(placed).files.items():
        yield [f"{printable(path.rpartition('/')[2])}:", *_quoted(text)]
