"""Makes a study of one sweep over a table and a range, with random edits, and knows what each has to run."""

from itertools import count
from pathlib import Path

import yaml


class TableStudy:
    """Has the sweep, a gather over all of it, and one over the copies of its first seed."""

    def __init__(self, random):
        self._random, self._numbers = random, count(1)
        self._is_named = random.random() < 0.7
        self._rows = [self._new_row() for _ in range(random.randint(2, 7))]
        self._columns, self._seeds, self._seeds_first = ["n", "value"], [1, random.randint(1, 3)], False
        self._version = self._retries = 0

    def text(self):
        """Writes the table, and returns the workflow."""
        lines = [self._columns, *([str(row.get(name, 0)) for name in self._columns] for row in self._rows)]
        Path("cases.csv").write_text("".join(",".join(line) + "\n" for line in lines))
        axes = [("file", "cases.csv"), ("seed", {"from": self._seeds[0], "to": self._seeds[1]})]
        case = {
            "command": f"work c-{{{{n}}}}-{{{{seed}}}} {{{{value}}}}v{self._version}",
            "sweep": dict(axes[::-1] if self._seeds_first else axes),
            "retries": self._retries,
        }
        tasks = [case]
        if self._is_named:
            case["name"] = "c-{{n}}-{{seed}}"
            tasks += [
                {"name": "all", "after": "c-*", "command": "work all"},
                {"name": "some", "after": "c-*-1", "command": "work some"},
            ]
        return yaml.safe_dump({"tasks": tasks}, sort_keys=False)

    def work(self):
        """Returns, for each task, all that decides its result."""
        seeds = range(self._seeds[0], self._seeds[1] + 1)
        cases = {f"c-{row['n']}-{s}": (row["value"], self._version) for row in self._rows for s in seeds}
        some = {name: work for name, work in cases.items() if name.endswith("-1")}
        return cases | ({"all": cases, "some": some} if self._is_named else {})

    def edit(self):
        random, rows = self._random, self._rows
        match random.randrange(11):
            case 0:
                rows.insert(random.randint(0, len(rows)), self._new_row())
            case 1:
                rows += [self._new_row(), self._new_row()]
            case 2 if len(rows) > 1:
                rows.remove(random.choice(rows))
            case 3:
                random.shuffle(rows)
            case 4:
                random.choice(rows)["value"] = next(self._numbers)
            case 5:
                first, second = random.choices(rows, k=2)
                first["value"], second["value"] = second["value"], first["value"]
            case 6:
                self._columns.insert(random.randint(0, 2), f"unused{next(self._numbers)}")
            case 7:
                self._seeds = [random.randint(0, 1), random.randint(1, 4)]
            case 8:
                self._seeds_first ^= True
            case 9:
                self._version += 1
            case 10:
                self._retries += 1

    def _new_row(self):
        return {"n": next(self._numbers), "value": self._random.randint(0, 2)}
