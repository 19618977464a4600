"""Warns of what a plan would pay for and not use, or use badly, and gives the remedy for each."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from math import ceil
from typing import NamedTuple

from ensemble.client.job import fit
from ensemble.client.plan.waves import simulate
from ensemble.journal.task_state import TaskState
from ensemble.scheduler.rules import Rules
from ensemble.text import count
from ensemble.views.planned import Plan, node_hours, survey
from launch_methods import mpich
from launch_methods.layout import Slot
from resource_configs.idlist import format_ids
from resource_configs.schema import Machine

_ONE_TASK_A_GPU = ("jsrun", "jsrun_flags")


class _Case(NamedTuple):
    """Holds the first rank with some flaw, and how many tasks have such ranks."""

    task: TaskState
    rank: int
    slot: Slot
    ranks_on_node: int
    tasks: int

    def __str__(self) -> str:
        others = f" (and ranks of {count(self.tasks - 1, 'more task')})" if self.tasks > 1 else ""
        return f"Rank {self.rank} of {self.task.path}{others}"


class Waste:
    """Examines a plan for idle nodes, GPUs and cores, and for ranks that are badly placed."""

    def __init__(self, plan: Plan, rules: Rules, machine: Machine) -> None:
        self._plan, self._rules, self._machine = plan, rules, machine
        self._node, self._size = plan.node, len(plan.site.nodes)
        self._core_of = {cpu: core for core in self._node.cores for cpu in core.cpus}
        self._placed = plan.placed()

    def warnings(self) -> list[str]:
        # Under a cap, the idle nodes and GPUs are its effect, and their usual remedies would mislead.
        idle = list(self._caps()) or [*self._idle_nodes(), *self._idle_gpus(), *self._idle_cores()]
        return [*idle, *self.of_ranks()]

    def of_ranks(self) -> list[str]:
        """Returns only the warnings about ranks that are badly placed."""
        # A launcher that picks cores does not follow the layout, and pretended cores have no domains.
        exact = self._plan.site.settings.pin and not self._plan.method.picks_cores
        misplaced = [*self._across_numa(), *self._far_from_gpu()] if exact else []
        return [*misplaced, *self._shared_cores(), *self._gpus_in_turn()]

    def _caps(self) -> Iterator[str]:
        """Warns if a site's cap on launches leaves the job idle while tasks wait."""
        plan, rules = self._plan, self._rules
        launches = [sum(rules.launches(each.shape) for each in wave) for wave in plan.waves]
        if len(plan.waves) == 1 or not (reached := self._cap_reached(max(launches))):
            return
        cap, key = reached
        uncapped = rules._replace(max_launches=0, max_launches_per_node=0, max_multi_node=0)
        free = simulate(plan.state, plan.site.nodes, uncapped)
        most = max(use.cores for use in plan.uses)
        if len(free) >= len(plan.waves) and max(use.cores for use in survey(free, self._node)[1]) <= most:
            return
        # A typical wave at the cap: tasks that need no launcher may fill the first ones.
        capped = sorted(use for use, n in zip(plan.uses, launches, strict=True) if n == max(launches))
        nodes, cores, _ = capped[len(capped) // 2]
        if nodes < self._size:
            effect = f"{self._size - nodes:,} of the {self._size:,} nodes empty"
        else:
            all_cores = self._size * len(self._node.usable_cores)
            effect = f"{all_cores - cores:,} of the {all_cores:,} cores idle"
        flux_helps = (
            plan.method.name != "flux"
            and self._machine.batch.system in ("slurm", "lsf")
            and not self._machine.with_launch_method("flux").launch.max_concurrent
        )
        ways = []
        if key == "max_multi_node":
            ways.append("keep each task to one node, or to whole nodes (see ranks_per_node)")
        elif self._node_local_helps():
            ways.append("set node_local_mpi, which lifts it for tasks that fit one node")
        if flux_helps:
            ways.append("set launch_method to flux, which has no such cap")
        busy = max(use.nodes for use in plan.uses)
        if busy < self._size:
            ways.append(f"set `nodes` to {busy}")
        ways.append("give each task more ranks or cores")
        longer = (
            f": the tasks take {len(plan.waves):,} waves in place of {len(free):,}"
            if len(free) < len(plan.waves)
            else ""
        )
        remedy = ", or ".join(ways)
        yield (
            f"{self._machine.name} allows {cap}, which leaves {effect} while tasks wait{longer}. "
            f"{remedy[0].upper()}{remedy[1:]}. If the site allows more, set launch.{key} in a machine file "
            "that extends this one."
        )

    def _cap_reached(self, launches: int) -> tuple[str, str] | None:
        """Returns the cap on launches that some wave reaches, in words, and its key in a machine file."""
        plan, rules = self._plan, self._rules
        calls = f"calls of {plan.method.name}"
        if 0 < rules.max_launches <= launches:
            return f"{rules.max_launches:,} {calls} at once", "max_concurrent"
        on_a_node = max(sum(rules.launches(t.task.spec.shape) for t in p.tasks) for p in plan.patterns)
        if 0 < rules.max_launches_per_node <= on_a_node:
            return f"{rules.max_launches_per_node:,} {calls} on a node", "max_per_node"
        if not rules.max_multi_node:
            return None
        for wave in plan.waves:
            spans = (each.layout.node_names for each in wave)
            touched = Counter(node for nodes in spans if len(nodes) > 1 for node in nodes)
            if rules.max_multi_node in touched.values():
                return (
                    f"{count(rules.max_multi_node, 'task')} on a node to span several nodes",
                    "max_multi_node",
                )
        return None

    def _node_local_helps(self) -> bool:
        rules = self._rules
        return not (rules.launch_all or rules.node_local_mpi) and any(
            rules.launches(each.shape) and sum(len(run.nodes) for run in each.layout.runs) == 1
            for each in self._placed
        )

    def _gpus_in_turn(self) -> Iterator[str]:
        """Warns if tasks share a GPU under a launcher that gives it to one task at a time."""
        if (name := self._plan.method.name) not in _ONE_TASK_A_GPU:
            return
        for pattern in self._plan.patterns:
            users: dict[int, list[TaskState]] = {}
            for on_node in pattern.tasks:
                for gpu in {gpu for slot in on_node.slots for gpu in slot.gpus}:
                    users.setdefault(gpu, []).append(on_node.task)
            if len(sharers := max(users.values(), key=len, default=[])) > 1:
                yield (
                    f"{sharers[0].path} shares a GPU with {count(len(sharers) - 1, 'other task')}, but {name} "
                    "gives a GPU to one task at a time, so such tasks run in turn, not at once as shown. Make "
                    "them ranks of one task, or set gpus_per_rank to 1."
                )
                return

    def _idle_nodes(self) -> Iterator[str]:
        if (busy := max(use.nodes for use in self._plan.uses)) < self._size:
            minutes = self._plan.config.job.minutes
            cost = f" (up to {node_hours((self._size - busy) * minutes / 60)})" if minutes else ""
            yield (
                f"Idle nodes: even the fullest wave leaves {self._size - busy:,} of the {self._size:,} nodes "
                f"empty{cost}. Set `nodes` to {busy}, or put more tasks side by side."
            )

    def _idle_gpus(self) -> Iterator[str]:
        each = len(self._node.gpus)
        fullest = max(self._plan.uses, key=lambda use: (use.gpus, -use.nodes))
        if self._plan.is_local or not (idle := each * fullest.nodes - fullest.gpus):
            return
        if not fullest.gpus:
            yield (
                f"Idle GPUs: no task asks for one, and the job has {each * self._size:,}. "
                "Set gpus_per_rank, or choose nodes without GPUs."
            )
            return
        shapes = {placed.shape for placed in self._placed}
        remedy = "Put more tasks or ranks side by side, or raise gpus_per_rank."
        for pattern in self._plan.patterns:
            slots = [slot for on_node in pattern.tasks for slot in on_node.slots]
            if not 0 < len({gpu for slot in slots for gpu in slot.gpus}) < each:
                continue
            if fair := self._fair_cores(slots):
                remedy = f"The cores run out first: lower cores_per_rank to {fair}, or raise gpus_per_rank."
            elif any(0 < shape.ranks_per_node < each for shape in shapes):
                remedy = "Raise ranks_per_node or gpus_per_rank, or put more tasks side by side."
            break
        yield (
            f"Idle GPUs: even the fullest wave leaves {idle:,} of the {each * fullest.nodes:,} GPUs on its "
            f"nodes unused. {remedy}"
        )

    def _fair_cores(self, slots: Sequence[Slot]) -> int:
        """Returns how many cores the rank with the most cores per GPU could have if all the node's GPUs were used.

        It is 0 if no rank's cores are in the way.
        """
        cores = len(self._node.usable_cores)
        sharers = Counter(gpu for slot in slots for gpu in slot.gpus)
        gpus = {slot: sum(Fraction(1, sharers[gpu]) for gpu in slot.gpus) for slot in slots if slot.gpus}
        greediest = max(gpus, key=lambda slot: len(self._cores(slot)) / gpus[slot])
        has, fair = len(self._cores(greediest)), cores * gpus[greediest] // len(self._node.gpus)
        left = cores - len({core for slot in slots for core in self._cores(slot)})
        return fair if max(fair, left) < has else 0

    def _idle_cores(self) -> Iterator[str]:
        """Warns if most cores stay idle; not on a node with GPUs, where spare cores are usual."""
        fullest = max(self._plan.uses, key=lambda use: use.cores)
        cores = len(self._node.usable_cores) * fullest.nodes
        if not (self._plan.is_local or self._node.gpus) and 2 * fullest.cores < cores:
            yield (
                f"Idle cores: even the fullest wave uses only {fullest.cores:,} of the {cores:,} cores on its "
                "nodes. Raise ranks or cores_per_rank, or put more tasks side by side."
            )

    def _across_numa(self) -> Iterator[str]:
        if not (case := self._find(lambda slot, _: len(self._domains(slot)) > 1)):
            return
        sizes, cores = Counter(core.numa for core in self._node.usable_cores), self._cores(case.slot)
        whole = sum(size // len(cores) for size in sizes.values())
        if not whole:
            remedy = (
                f"Lower cores_per_rank to {max(sizes.values())}, the size of a domain, and use more ranks."
            )
        elif case.ranks_on_node <= whole:
            remedy = (
                "Other ranks have left only scattered cores. Give all ranks numbers of cores that add up to "
                f"the {max(sizes.values())} of a domain, or put tasks of different sizes in different stages."
            )
        else:
            ranks = case.ranks_on_node
            even = min(sizes.values()) // ceil(ranks / len(sizes))
            remedy = (
                f"A node holds {whole} such ranks within its domains: set ranks_per_node to {whole} or less"
            )
            remedy += f", or lower cores_per_rank to {even}." if 0 < even < len(cores) else "."
        if self._plan.site.settings.network == "slingshot":
            remedy += f" As it is, the task gets {mpich.NIC_POLICY}=BLOCK, or Cray MPICH would abort it."
        yield (
            f"{case} lies across {len(self._domains(case.slot))} NUMA domains, on cores {format_ids(cores)}, "
            f"so a part of its memory is far away. {remedy}"
        )

    def _far_from_gpu(self) -> Iterator[str]:
        near = {
            gpu.id: {core.numa for core in self._node.cores if core.index in gpu.cores}
            for gpu in self._node.gpus
        }

        def is_far(slot: Slot, _: tuple[Slot, ...]) -> bool:
            return bool(slot.gpus) and all(self._domains(slot).isdisjoint(near[gpu]) for gpu in slot.gpus)

        if case := self._find(is_far):
            yield (
                f"{case} is in another NUMA domain than its GPU {format_ids(case.slot.gpus)}, since the near "
                "cores are taken. Give the ranks beside it fewer cores, or set ranks_per_node lower."
            )

    def _shared_cores(self) -> Iterator[str]:
        users: dict[int, Counter[int]] = {}

        def shares(slot: Slot, slots: tuple[Slot, ...]) -> bool:
            if id(slots) not in users:
                users[id(slots)] = Counter(core for other in slots for core in self._cores(other))
            return any(users[id(slots)][core] > 1 for core in self._cores(slot))

        if not (case := self._find(shares)):
            return
        shape = case.task.spec.shape
        enough = 0 if self._plan.is_local else fit.nodes_for_whole_cores(shape, self._node, self._rules) or 0
        if enough > self._size:
            remedy = f"Set `nodes` to {enough} for whole cores, or use fewer ranks."
        elif self._rules.share_cores and not self._plan.is_local:
            remedy = "Set cores_per_rank for whole cores, or switch share_cores off."
        else:
            remedy = f"For whole cores, use fewer ranks{' a node' if shape.ranks_per_node else ''}."
        yield f"{case} shares a core with another of its ranks, each on its own hardware threads. {remedy}"

    def _find(self, is_flawed: Callable[[Slot, tuple[Slot, ...]], bool]) -> _Case | None:
        """Returns the first rank whose slot `is_flawed`, if any.

        Each pattern of slots is judged once, however many nodes and tasks have it.
        """
        verdicts: dict[tuple[Slot, ...], int | None] = {}
        first, tasks = None, 0
        for placed in self._placed:
            rank = 0
            for run in placed.layout.runs:
                if (slots := run.slots) not in verdicts:
                    verdicts[slots] = next(
                        (i for i, slot in enumerate(slots) if is_flawed(slot, slots)), None
                    )
                if (local := verdicts[slots]) is not None:
                    first = first or (placed.task, rank + local, slots[local], len(slots))
                    tasks += 1
                    break
                rank += run.size
        return _Case(*first, tasks) if first else None

    def _cores(self, slot: Slot) -> set[int]:
        return {self._core_of[cpu].index for cpu in slot.cpus}

    def _domains(self, slot: Slot) -> set[int]:
        return {self._core_of[cpu].numa for cpu in slot.cpus}
