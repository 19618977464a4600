"""Collects the files of the laptop that one command names, itself or through its workflow."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from posixpath import dirname, join, normpath

from ensemble import terminal
from ensemble.client import files
from ensemble.client.job import pitfalls
from ensemble.client.job.unstaged import UnstagedFiles
from ensemble.client.python import requirements
from ensemble.client.remote import messages, trees
from ensemble.client.remote.laptop.connection import Connection
from ensemble.client.remote.laptop.two_sides import TwoSides
from ensemble.client.remote.named_files import NamedFiles
from ensemble.exceptions import Refused
from ensemble.model.task import TaskSpec
from ensemble.workflow.overrides import Overrides
from ensemble.workflow.sweeps import walks
from ensemble.workflow.yaml import reader
from resource_configs.catalog import is_machine_file
from resource_configs.errors import ConfigError
from resource_configs.yamlfile import YamlFile


class Sources:
    """Holds those files. The paths that its methods take are relative to the current directory."""

    def __init__(self, connection: Connection) -> None:
        self._sides = sides = TwoSides(connection)
        self._here = normpath(sides.top + connection.directory)
        self._of_command = NamedFiles(sides.top, self._here)
        self._named = [self._of_command]
        self._defining: set[str] = set()
        self.origin = connection.directory
        """The path of the workflow's folder."""

    def close(self) -> None:
        self._sides.close()

    def add_workflow(self, file: str, overrides: Overrides) -> reader.Ensemble:
        """Reads a YAML file, and adds it with all that it names. Refuses a mistake in it, as the host would."""
        sides, path = self._sides, normpath(join(self._here, file))
        with sides.reading():
            read = reader.read(Path(path), overrides)
            workflow = read.workflow
            lists = files.parse("shared_data", workflow.shared_data) + files.parse(
                "outputs", workflow.outputs
            )
        named = NamedFiles(sides.top, origin := dirname(path))
        self._named.append(named)
        self.origin = self._path(origin)
        self._define([path, *sides.tables])
        named.add_all((match, "mention") for match in sides.matches)
        named.add_all(named.of_transfers(lists))
        for stage in (stage for pipeline in workflow.pipelines for stage in pipeline.stages):
            named.add_stage(stage)
            for task in walks.differing(stage, lambda sweep: _templates(sweep.model)):
                self._define(_templates(task))
        for pool in read.resource.by_pool().values():
            named.add_all(each for line in pool.setup for each in named.of_shell_text(line, ""))
            if pool.resource != overrides.resource.get("resource"):
                self._define(_machine_files(pool.resource, origin, sides.top))
        for env in read.python_envs.values():
            lines = (line for text in env.requirements or () for line in text.splitlines())
            named.add_all((each, "input") for each in requirements.named_paths(lines, origin, origin, set()))
        # The host can warn only of files that it gets.
        sent = cache(named.files)
        left_here = UnstagedFiles(origin, lambda each: os.path.isfile(each) and each not in sent())
        for warning in pitfalls.of_unstaged_files(workflow.pipelines, left_here):
            terminal.say(f"warning: {warning}")
        return read

    def add_machine(self, file: str) -> None:
        self._define(_machine_files(file, self._here, self._sides.top))

    def add_list(self, file: str | None, text: str) -> None:
        """Adds a list of commands, and what its lines name. One from stdin has no `file`."""
        self._define([join(self._here, file)] if file else [])
        for line in text.split("\n"):
            self._of_command.add_all(self._of_command.of_shell_text(line, self._here))

    def add_words(self, words: Sequence[str]) -> None:
        self._of_command.add_all(self._of_command.of_words(words, self._here))

    def offer(self) -> tuple[messages.Offer, dict[str, os.stat_result]]:
        """Returns the offer for the host, and how each of its files was when that was made."""
        found: dict[str, os.stat_result] = {}
        scopes: set[str] = set()
        for named in self._named:
            try:
                there, whole = named.resolve()
            except OSError as error:
                place = self._path(str(error.filename))
                raise Refused(f"{place}: cannot read it: {error.strerror}. Check its permissions.") from None
            except UnicodeEncodeError as error:
                raise Refused(
                    f"{self._path(error.object)}: no file name can be spelt so in this locale. Set PYTHONUTF8=1."
                ) from None
            found.update((self._path(path), status) for path, status in there.items())
            scopes.update(map(self._path, whole))
        regular = {path: status for path, status in found.items() if stat.S_ISREG(status.st_mode)}
        sides = self._sides
        globs = sides.globs.union(*(named.globs for named in self._named))
        outside = {path for named in self._named for path in named.outside}
        offer = messages.Offer(
            versions={path: trees.version_of(path, status) for path, status in sorted(regular.items())},
            defining=[self._path(path) for path in self._defining if trees.is_within(path, sides.top)],
            directories=sorted(found.keys() - regular.keys()),
            scopes=sorted(scopes),
            globs=[(self._path(directory), pattern) for directory, pattern in globs],
            outside=sorted(sides.as_written(p) for p in outside if os.path.exists(sides.on_the_laptop(p))),
        )
        return offer, regular

    def _define(self, paths: Iterable[str]) -> None:
        for path in map(normpath, paths):
            if path not in self._defining:
                self._defining.add(path)
                self._of_command.add(path)

    def _path(self, behind_the_link: str) -> str:
        return behind_the_link.removeprefix(self._sides.top) or "/"


def _templates(task: TaskSpec) -> list[str]:
    return [each.filling.path for each in task.inputs if each.filling]


def _machine_files(name: object, directory: str, top: str) -> Iterator[str]:
    """Yields the path of a machine's file, if it has one, and of those that it extends."""
    seen = set()
    while isinstance(name, str) and is_machine_file(name) and not name.startswith("~"):
        if (path := normpath(join(directory, name))) in seen:
            return
        seen.add(path)
        yield path
        name, directory = None, dirname(path)
        with contextlib.suppress(ConfigError):  # The host reports it.
            if trees.is_within(path, top) and isinstance(data := YamlFile(Path(path)).data, dict):
                name = data.get("extends")
