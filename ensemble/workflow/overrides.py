"""Applies the command line's options over what a workflow says about its resource and its variables."""

from collections.abc import Collection, Mapping
from os.path import expanduser
from typing import Any

from msgspec import Struct, field

from ensemble import paths
from ensemble.exceptions import Refused
from ensemble.workflow.resource import THIS_COMPUTER, JobKeys, ResourceDescription
from resource_configs.catalog import is_machine_file
from resource_configs.errors import suggest
from resource_configs.mistakes import ValidationError, first_mistake
from resource_configs.validation import check_shell_text

_SIZE = ("nodes", "cpus", "gpus", "memory")
_OF_A_QUEUE = ("max_jobs", "min_walltime", "shrink", "max_node_hours", "exclusive")
_OF_THE_MACHINE = (
    "project", "queue", "batch_options", "alloc_flags", "system_architecture", "setup", "smt", "gpu_unit",
    "launch_method", "launcher_command", "launcher_options", "mpi", "node_local_mpi",
)  # fmt: skip


class Overrides(Struct, frozen=True):
    """Holds the keys of a resource description and the variables that the command line gives, as text."""

    resource: Mapping[str, str] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, resource: Mapping[str, str], assignments: Collection[str]) -> "Overrides":
        """Checks the options by themselves, so that a mistake in one is not blamed on the file."""
        for key, value in resource.items():
            if not value.strip():
                raise Refused(f"--{key}: the value is empty. Give one, or leave the option out.")
        try:
            ResourceDescription.model_validate({"resource": THIS_COMPUTER, **resource})
        except ValidationError as error:
            mistake = first_mistake(error)
            raise Refused(f"--{mistake.location[0]}: {mistake.message}") from None
        if is_machine_file(machine := resource.get("resource", "")):
            resource = {**resource, "resource": str(paths.absolute(expanduser(machine)))}
        return cls(resource, dict(map(_assignment, assignments)))

    @property
    def names(self) -> tuple[str, ...]:
        """Returns the options without their values."""
        return *(f"--{key}" for key in self.resource), *(f"--set {name}" for name in self.variables)

    def check_variables(self, known: Collection[str], file: object) -> None:
        """Refuses a `--set` of a name that is not among the file's variables."""
        for name in self.variables:
            if name not in known:
                advice = suggest(name, known) if known else "Give it a default under `variables`."
                raise Refused(f"--set {name}: {file} has no variable of that name. {advice}")

    def over(self, written: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Returns a resource description's keys with the options applied, and a warning if some no longer hold.

        An option holds for every pool, also for one that gives that key itself.
        """
        before = str(written.get("resource") or self.resource.get("resource", THIS_COMPUTER))
        machine = self.resource.get("resource", before)
        if machine.startswith("local.") and "resource" not in self.resource:
            # Or work that is meant for the queue would run on the login node.
            for key in self.resource.keys() & {"project", "queue"}:
                raise Refused(f"--{key}: the run is on this computer. Name the machine with --resource.")
        kept, void = self._kept(written, before)
        if "pools" in kept:
            kept["pools"] = dict(kept["pools"])
            for name, own in kept["pools"].items():
                kept["pools"][name], of_pool = self._kept(own, own.get("resource") or before)
                void += of_pool
        left_out = ", ".join(f"`{key}`" for key in dict.fromkeys(void))
        warning = f"The run is on {machine}, so what was given for {before} is left out: {left_out}."
        return {**kept, "resource": machine, **self.resource}, [warning] if left_out else []

    def _kept(self, written: Mapping[str, Any], before: str) -> tuple[dict[str, Any], list[str]]:
        """Returns the keys that still hold beside the options, and those that held only on the machine `before`."""
        machine = self.resource.get("resource", before)
        is_local = machine.startswith("local.")
        void: list[str] = []
        if machine != before:
            void += (key for key in _OF_THE_MACHINE if key != "project" or _site(machine) != _site(before))
            if is_local != before.startswith("local."):
                void += (*_SIZE, "min_nodes", *(_OF_A_QUEUE if is_local else ()))
        replaced = {*self.resource, *(_SIZE if "nodes" in self.resource and not is_local else ())}
        kept = {key: value for key, value in written.items() if key not in void and key not in replaced}
        for key in ("nodes", "walltime"):
            if key in self.resource and (least := kept.get(f"min_{key}")):
                kept[f"min_{key}"] = _lower(key, least, self.resource[key])
        return kept, [key for key in written if key in void and key not in replaced]

    def place(self, written: str = "") -> str:
        """Returns where the resource description is, as the start of a message. `written` is its `file:line`."""
        options = " ".join(f"--{key} {value}" for key, value in self.resource.items())
        place = " with ".join(filter(None, [written, options]))
        return place and f"{place}: "


NO_OVERRIDES = Overrides()


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise Refused("--set: expected NAME=VALUE, with no space around the `=`.")
    try:
        return name, check_shell_text(value)
    except ValueError:
        raise Refused(f"--set {name}: the value is not valid Unicode. Retype it.") from None


def _lower(key: str, written: object, option: str) -> object:
    """Returns the option if it is less than the `min_` key that is `written`, and otherwise that."""
    try:
        values = [getattr(JobKeys.model_validate({key: each}), key) or 0 for each in (written, option)]
    except ValidationError:
        return written  # It is refused with its place.
    return option if values[1] < values[0] else written


def _site(machine: str) -> str:
    """Returns what the machines of one centre have in common, where a project usually holds on all of them."""
    return machine if is_machine_file(machine) else machine.partition(".")[0]
