"""A scheduler whose every answer is checked against the topologies, by code that shares nothing with it."""

from collections import Counter

from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.scheduler.queue import Scheduler
from ensemble.scheduler.rules import Rules
from resource_configs.topology import Topology, regular_cores, spread_gpus


def node(cores=4, threads=1, gpus=0, sockets=1, memory_mb=0, scratch_mb=0):
    layout = regular_cores(sockets, cores // sockets, threads)
    return Topology(layout, spread_gpus(gpus, layout), (), memory_mb, scratch_mb)


def cluster(count, topology):
    return {f"n{index}": topology for index in range(count)}


def shape(ranks=1, cores=0, threads=1, gpus=0, memory_mb=0, scratch_mb=0, **task):
    return Shape((RankShape(ranks, cores, threads, int(gpus * WHOLE_GPU), memory_mb, scratch_mb),), **task)


def ranks_by_node(layout):
    return {name: len(slots) for name, slots in layout.nodes()}


class Audit:
    def __init__(self, nodes, rules=None):
        self.nodes, self.rules = dict(nodes), rules or Rules()
        self.scheduler = Scheduler(nodes, self.rules)
        self.shapes, self.waiting, self.running, self.removed = {}, [], {}, set()
        self.allowed, self.preferred, self.services = {}, {}, {}

    @property
    def placed(self):
        return self.services | self.running

    def occupy(self, shape):
        if layout := self.scheduler.occupy(shape):
            service = -1 - len(self.services)
            self.shapes[service], self.services[service] = shape, layout
            self._check_layout(shape, layout)
            self._check_nothing_is_given_twice()
        return layout

    def submit(self, shape, task=None, only=None, avoid=()):
        task = len(self.shapes) if task is None else task
        self.shapes[task] = shape
        self.waiting.append(task)
        self.allowed[task] = frozenset(self.nodes) if only is None else only
        self.preferred[task] = self.allowed[task] - set(avoid)
        self._give_up_avoiding_if_need_be(task)
        self.scheduler.submit(task, shape, only, avoid)
        return task

    def withdraw(self, task):
        self.waiting.remove(task)
        self.scheduler.withdraw(task)

    def release(self, *tasks):
        for task in tasks:
            del self.running[task]
            self.scheduler.release(task)

    def remove_node(self, name):
        self.removed.add(name)
        stranded = self.scheduler.remove_node(name)
        for task in stranded:
            self.waiting.remove(task)
            assert not self.scheduler.idle.fits(self.shapes[task], self.allowed[task])
        for task in self.waiting:
            assert self.scheduler.idle.fits(self.shapes[task], self.allowed[task])
            self._give_up_avoiding_if_need_be(task)
        return stranded

    def _give_up_avoiding_if_need_be(self, task):
        if not self.scheduler.idle.fits(self.shapes[task], self.preferred[task]):
            self.preferred[task] = self.allowed[task]

    def schedule(self):
        started = self.scheduler.schedule()
        for task, layout in started:
            self.waiting.remove(task)
            self.running[task] = layout
            self._check_layout(self.shapes[task], layout)
            assert set(ranks_by_node(layout)) <= self.preferred[task]
        if started:
            self._check_nothing_is_given_twice()
        return [task for task, _ in started]

    def finish(self):
        """Lets every task run, the oldest ending first."""
        self.schedule()
        while self.running:
            self.release(next(iter(self.running)))
            self.schedule()

    def _check_layout(self, shape, layout):
        names, counts = zip(*((name, len(slots)) for name, slots in layout.nodes()), strict=True)
        assert len(set(names)) == len(names) and not set(names) & self.removed
        assert max(counts) <= (shape.ranks_per_node or shape.ranks)
        assert len(names) == 1 or not self.rules.single_node
        if self.rules.ordered_nodes:
            assert list(names) == [name for name in self.nodes if name in names]
        if self.rules.consecutive_nodes:
            first = list(self.nodes).index(names[0])
            assert list(names) == list(self.nodes)[first : first + len(names)]
            assert set(counts[1:-1]) <= {max(counts)}
        elif self.rules.uniform_nodes:
            assert len(set(counts[:-1])) <= 1 and counts[-1] <= counts[0]
        groups = [index for index, group in enumerate(shape.groups) for _ in range(group.count)]
        assert [rank.slot.group for rank in layout.ranks()] == groups
        for _, name, slot in layout.ranks():
            topology, asked = self.nodes[name], shape.groups[slot.group]
            assert set(slot.cpus) <= set(topology.usable_cpus)
            assert set(slot.gpus) <= {gpu.id for gpu in topology.gpus}
            assert len(set(slot.gpus)) == -(-asked.gpus // WHOLE_GPU)
            if asked.cores:
                cores = [core for core in topology.cores if set(core.cpus) & set(slot.cpus)]
                assert len(cores) == asked.cores
                assert sorted(cpu for core in cores for cpu in core.cpus) == list(slot.cpus)
            else:
                assert len(slot.cpus) >= asked.threads

    def _needs_launcher(self, task):
        on_its_own = self.rules.node_local_mpi and len(self.placed[task].counts) == 1
        return self.shapes[task].launched and not on_its_own

    def _check_nothing_is_given_twice(self):
        cpus, gpus, memory, launches, owners = Counter(), Counter(), Counter(), Counter(), {}
        scratch = Counter()
        launched = [task for task in self.placed if self.rules.launch_all or self._needs_launcher(task)]
        for task, layout in self.placed.items():
            launches.update(name for name, _ in layout.nodes() if task in launched)
            for _, name, slot in layout.ranks():
                asked = self.shapes[task].groups[slot.group]
                cpus.update((name, cpu) for cpu in slot.cpus)
                gpus.update({(name, gpu): min(asked.gpus, WHOLE_GPU) for gpu in slot.gpus})
                memory[name] += asked.memory_mb
                scratch[name] += asked.scratch_mb
                for core in self.nodes[name].cores:
                    if not self.rules.share_cores and set(core.cpus) & set(slot.cpus):
                        assert owners.setdefault((name, core.index), task) == task
        assert max(cpus.values()) == 1
        assert max(gpus.values(), default=0) <= WHOLE_GPU
        assert all(used <= (self.nodes[name].memory_mb or used) for name, used in memory.items())
        assert all(used <= (self.nodes[name].scratch_mb or used) for name, used in scratch.items())
        assert len(launched) <= (self.rules.max_launches or len(launched))
        spans = [layout.node_names for layout in self.placed.values()]
        multi_node = Counter(name for names in spans if len(names) > 1 for name in names)
        assert all(count <= (self.rules.max_multi_node or count) for count in multi_node.values())
        assert all(count <= (self.rules.max_launches_per_node or count) for count in launches.values())
