"""Makes random studies and edits of them, and knows by itself which tasks an edit has to run."""

from dataclasses import dataclass, field
from itertools import count

import yaml

PIPELINES, LEVELS = 2, 3


@dataclass(eq=False)
class Entry:
    """One entry of the file. It may only come after entries of a lower `rank`, so there is no cycle."""

    number: int
    pipeline: int
    level: int
    values: list
    is_named: bool
    version: int = 0
    is_broken: bool = False
    cores: int = 1
    after: list = field(default_factory=list)
    gathers: list = field(default_factory=list)

    @property
    def rank(self):
        return self.level, self.number

    def pattern(self, reader):
        is_neighbour = (self.pipeline, self.level) == (reader.pipeline, reader.level)
        return ("" if is_neighbour else f"p{self.pipeline}/s{self.level}/") + f"e{self.number}-*"

    def written(self):
        words = [f"work e{self.number}-{{{{x}}}} v{self.version}", *(["broken"] * self.is_broken)]
        words += (f"{{{{sandbox:{each.pattern(self)}}}}}/out" for each in self.gathers)
        task = {"command": " ".join(words), "sweep": {"x": self.values}, "cores_per_rank": self.cores}
        task |= {"name": f"e{self.number}-{{{{x}}}}"} if self.is_named else {}
        return task | ({"after": [each.pattern(self) for each in self.after]} if self.after else {})

    def tasks(self):
        return [f"e{self.number}-{value}" for value in self.values]


class Study:
    def __init__(self, random):
        self._random, self._numbers, self._values = random, count(), count()
        self.entries, self._pipelines = [], list(range(PIPELINES))
        for _ in range(random.randint(2, 7)):
            self._add_entry()

    def text(self):
        pipelines = []
        for pipeline in self._pipelines:
            levels = [
                [e for e in self.entries if (e.pipeline, e.level) == (pipeline, n)] for n in range(LEVELS)
            ]
            stages = [
                {"name": f"s{n}", "tasks": [e.written() for e in own]} for n, own in enumerate(levels) if own
            ]
            pipelines += [{"name": f"p{pipeline}", "stages": stages}] if stages else []
        return f"# {self._random.random()}\n" + yaml.safe_dump({"pipelines": pipelines})

    def edit(self):
        edits = (self._add_entry, self._remove_entry, self._add_value, self._remove_value, self._reorder)
        self._random.choice(
            [*edits, self._change_command, self._break_or_mend, self._more_cores, self._link]
        )()

    def work(self):
        """Returns, for each task, all that decides its result."""

        def names(entries):
            return {task for entry in entries for task in entry.tasks()}

        return {
            task: (e.version, e.is_broken, [names([each]) for each in e.gathers], names(e.after + e.gathers))
            for e in self.entries
            for task in e.tasks()
        }

    def with_all_after(self, tasks):
        found = set(tasks)
        for entry in sorted(self.entries, key=lambda entry: entry.rank):
            earlier = [e for e in self.entries if e.pipeline == entry.pipeline and e.level < entry.level]
            if any(
                task in found for each in (*earlier, *entry.after, *entry.gathers) for task in each.tasks()
            ):
                found.update(entry.tasks())
        return found

    def _add_entry(self):
        random = self._random
        values = [next(self._values) for _ in range(random.randint(1, 3))]
        place = random.randrange(PIPELINES), random.randrange(LEVELS)
        entry = Entry(next(self._numbers), *place, values, is_named=random.random() < 0.75)
        self.entries.insert(random.randint(0, len(self.entries)), entry)
        for _ in range(random.randint(0, 2)):
            self._link(entry)

    def _link(self, entry=None):
        entry = entry or self._any()
        if others := [each for each in self.entries if each.is_named and each.rank < entry.rank]:
            other = self._random.choice(others)
            # Within a pipeline, a gather from an earlier stage adds no dependency of its own.
            is_earlier_stage = other.pipeline == entry.pipeline and other.level < entry.level
            links = entry.after if self._random.random() < 0.5 else entry.gathers
            links += [] if other in links else [other]
            entry.after += [other] if is_earlier_stage and other not in entry.after else []

    def _remove_entry(self):
        if len(self.entries) > 1:
            self.entries.remove(gone := self._any())
            for entry in self.entries:
                entry.after = [each for each in entry.after if each is not gone]
                entry.gathers = [each for each in entry.gathers if each is not gone]

    def _add_value(self):
        values = self._any().values
        values.insert(self._random.randint(0, len(values)), next(self._values))

    def _remove_value(self):
        if len(values := self._any().values) > 1:
            values.remove(self._random.choice(values))

    def _reorder(self):
        for each in (self.entries, self._pipelines, self._any().values):
            self._random.shuffle(each)

    def _change_command(self):
        self._any().version = next(self._values) + 1

    def _break_or_mend(self):
        broken = [entry for entry in self.entries if entry.is_broken]
        entry = broken[0] if broken else self._any()
        entry.is_broken = not entry.is_broken

    def _more_cores(self):
        entry = self._any()
        entry.cores = 3 - entry.cores

    def _any(self):
        return self._random.choice(self.entries)
