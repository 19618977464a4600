"""Says where in its file a compiled task is written, and under which name."""

from functools import cache
from typing import Any

from ensemble.workflow.yaml.build import Builder
from ensemble.workflow.yaml.placeholders import Problem
from resource_configs.mistakes import Location, format_location
from resource_configs.yamlfile import YamlFile


class Places:
    """Answers for the tasks that may come after others, by the uids that their positions give them."""

    def __init__(self, file: YamlFile, builder: Builder) -> None:
        self._file, self._location, self._templates = file, builder.location, builder.dependent
        self._name = cache(self._written_name)

    def field(self, uid: str, at: Location, near: str) -> str:
        """Returns `file:line: ` for a location among a task's fields, which may come from its defaults."""
        written = self._location(uid)
        if template := self._templates.get(written):
            return f"{self._file.place(template.locate(Problem(at, '')).at, near)}: "
        return f"{self._file.place((*written, *at), near)}: "

    def entry(self, uid: str) -> tuple[Location, str]:
        written = self._location(uid)
        return written, self._name(written)

    def _written_name(self, at: Location) -> str:
        """Returns the names of an entry's pipeline, its stage and itself as they are written, where they have one."""
        data: Any = self._file.data
        names = []
        for key, number in zip(at[::2], at[1::2], strict=True):
            data = data[key][number]
            names.append(data.get("name"))
        own = self._templates[at].written_name if at in self._templates else names[-1]
        return "/".join(map(str, filter(None, [*names[:-1], own or format_location(at[-2:])])))
