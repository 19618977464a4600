"""Makes the keywords of an `Executor` from the options, their file, and what the rules ask of Slurm."""

import os
import re
import shutil
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from posixpath import basename
from typing import Any

from ensemble import paths
from ensemble.client.job.target import machine_of
from ensemble.exceptions import Refused
from ensemble.workflow.overrides import Overrides
from ensemble.workflow.resource import ResourceDescription
from ensemble.workflow.yaml import resource_keys
from ensemble.workflow.yaml.placeholders import Problem
from resource_configs.catalog import is_machine_file
from resource_configs.errors import ConfigError, suggest
from resource_configs.yamlfile import YamlFile
from snakemake_executor_plugin_ensemble.demand import Demand, SlurmPlace
from snakemake_executor_plugin_ensemble.settings import ExecutorSettings

Keywords = dict[str, Any]

_OF_THE_RUN = ("max_allocations", "idle_timeout")
_OF_THE_FILE = ("resource", "pools", "max_node_hours", *_OF_THE_RUN)


def keywords_of(settings: ExecutorSettings) -> Keywords:
    """Returns what the user has said about the batch jobs, or raises `Refused`."""
    given = {
        key: str(value)
        for key, value in asdict(settings).items()
        if value not in ("", None) and value is not False
    }
    path, allocations = given.pop("config", ""), given.pop("max_allocations", "")
    try:
        overrides = Overrides.parse(given, ())
        keywords = (
            _with_file(Path(path), overrides)
            if path
            else _dump(ResourceDescription.model_validate(overrides.over({})[0]))
        )
    except Refused as error:
        raise Refused(re.sub(r"(?<!\S)--(\w+)", lambda found: option(found[1]), str(error))) from None
    except ConfigError as error:
        raise Refused(f"{option('config')}: {error}") from None
    return keywords | ({"max_allocations": allocations} if allocations else {})


def option(key: str) -> str:
    return f"--ensemble-{key.replace('_', '-')}"


def _dump(description: ResourceDescription) -> Keywords:
    return description.model_dump(exclude_defaults=True)


def _with_file(path: Path, overrides: Overrides) -> Keywords:
    file = YamlFile(path)
    if not isinstance(file.data, dict):
        raise file.error((), "expected `key: value` pairs, such as `resource: {resource: generic.slurm}`.")
    for key in sorted(file.data.keys() - _OF_THE_FILE):
        under = key in ResourceDescription.known_keys()
        advice = "Put it under `resource`." if under else suggest(key, _OF_THE_FILE)
        raise file.error((key,), f"this file has no such key. {advice}")
    try:
        document, _ = resource_keys.validated(file, file.data, overrides)
    except Problem as problem:
        raise file.error(problem.at, problem.message, problem.near) from None
    keywords: Keywords = _dump(document.resource) if document.resource else {"resource": "local.localhost"}
    for keys in (keywords, *keywords.get("pools", {}).values()):
        if is_machine_file(keys.get("resource", "")):
            keys["resource"] = str(paths.absolute(path.parent / os.path.expanduser(keys["resource"])))
    return keywords | {key: getattr(document, key) for key in _OF_THE_RUN if key in file.data}


class Description:
    """Holds the keywords of the `Executor` for some demands, and knows which of its pools each goes to."""

    def __init__(self, given: Keywords, demands: Collection[Demand]) -> None:
        self.keywords, self._given = dict(given), given
        keys = {key: value for key, value in given.items() if key not in _OF_THE_RUN}
        wanted = ResourceDescription.model_validate(keys)
        machine = machine_of(wanted, paths.current_directory(), "")
        self.is_local = machine.batch.system == "local"
        self._queues = {pool.queue: name for name, pool in reversed(wanted.by_pool().items()) if pool.queue}
        self._pools: dict[SlurmPlace, str] | None = None
        """None where the rules have no say in the kinds of job."""
        is_in_a_job = "SLURM_JOB_ID" in os.environ and not (wanted.new_job or wanted.has_pools)
        if machine.batch.system == "slurm" and not is_in_a_job:
            self._follow_places({self._open_part(demand) for demand in demands})
        if machine.name == "generic.slurm" and not (
            wanted.mpi or wanted.launch_method or wanted.launcher_command
        ):
            self.keywords |= _launcher_keys([demand for demand in demands if demand.is_mpi])

    def pool_of(self, demand: Demand) -> str | None:
        """Returns the name of its pool: empty for any, and None if it needs a kind of job that is not among these."""
        if self._pools is not None:
            return self._pools.get(self._open_part(demand))
        if "pools" in self._given:
            return demand.pool or self._queues.get(demand.place.queue, "")
        return ""

    def _open_part(self, demand: Demand) -> SlurmPlace:
        """Returns a rule's place, without what the user has given for all rules."""
        overridden = {key: "" for key in ("queue", "project") if key in self._given}
        return demand.place._replace(**overridden)  # type: ignore[arg-type]

    def _follow_places(self, places: Collection[SlurmPlace]) -> None:
        """Asks for the kind of job that the rules name, or for a pool of each kind."""
        if "pools" in self._given:
            if len(projects := {place.project for place in places} - {""}) == 1:
                self.keywords["project"] = projects.pop()
            return
        self._pools = {}
        pools: dict[str, Keywords] = {}
        for place in sorted(places):
            name = re.sub(r"[^\w-]+", "-", place.queue).strip("-")[:50] or "default"
            name += f"-{len(pools) + 1}" if name in pools else ""
            options = place.batch_options and [*self._given.get("batch_options", ()), *place.batch_options]
            pools[name] = {
                key: value for key, value in (place._asdict() | {"batch_options": options}).items() if value
            }
            self._pools[place] = name if len(places) > 1 else ""
        self.keywords |= {"pools": pools} if len(pools) > 1 else next(iter(pools.values()), {})


def _launcher_keys(demands: Collection[Demand]) -> Keywords:
    """Returns the way to start ranks that all rules agree on. Of an unknown cluster, they know best."""
    plugins = {plugin for demand in demands for plugin in demand.plugins}
    launchers = {launcher for demand in demands for launcher in demand.launchers}
    if len(plugins) == 1:
        return {"mpi": plugins.pop()}
    if launchers and all(basename(each).startswith(("mpirun", "mpiexec")) for each in launchers):
        command = launchers.pop() if len(launchers) == 1 else "mpirun"
        if shutil.which(command):
            return {"launch_method": "mpirun", "launcher_command": command}
    return {}
