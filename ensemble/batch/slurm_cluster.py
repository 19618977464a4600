"""What a Slurm cluster says about itself before a job is submitted: its nodes, and the limits on them."""

import getpass
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ensemble.batch import slurm_text
from ensemble.batch.base import BatchError, NodeKind
from ensemble.batch.slurm import Slurm
from ensemble.exceptions import Refused
from resource_configs.errors import suggest


class Partition(NamedTuple):
    name: str
    nodes: dict[NodeKind, list[str]]
    minutes: int | None
    others_with_gpus: list[str]

    @property
    def kinds(self) -> Counter[NodeKind]:
        return Counter({kind: len(names) for kind, names in self.nodes.items()})

    @property
    def size(self) -> int:
        return self.kinds.total()


class MemoryLimit(NamedTuple):
    megabytes: int
    per_cpu: bool


class SlurmCluster:
    """One cluster. Without a name, it is the one that Slurm's commands talk to by default."""

    def __init__(self, name: str = "") -> None:
        self._slurm = Slurm()
        self._options = [f"--clusters={name}"] if name else []

    def partition(self, queue: str | None) -> Partition:
        """Returns the partition of that name, or the default one."""
        try:
            listed = self._slurm.nodes("--all", *self._options)
        except BatchError as error:
            raise Refused(f"Slurm does not describe its nodes: {error}. Check that `sinfo` works.") from None
        names = sorted({node.partition for node in listed})
        if not (queue := queue or next((node.partition for node in listed if node.is_default), None)):
            raise Refused(
                f"this cluster has no default partition. Set `queue` to one of: {', '.join(names)}."
            )
        if unknown := [name for name in queue.split(",") if name not in names]:
            trial = ["sbatch", *self._options, "--test-only", f"--partition={queue}", "--wrap=:"]
            raise Refused(
                f"queue: Slurm has no partition '{unknown[0]}'. {suggest(unknown[0], names)}\n"
                f"{self._slurm.ask(trial).words}"
            )
        own = {node.name: node for node in listed if node.partition in queue.split(",")}
        by_kind: dict[NodeKind, list[str]] = {}
        caches = self._counts_caches_as_sockets()
        for node in own.values():
            by_kind.setdefault(node.kind._replace(sockets_are_caches=caches), []).append(node.name)
        limits = [node.minutes for node in own.values()]
        minutes = None if None in limits else max(limit or 0 for limit in limits)
        with_gpus = {node.partition for node in listed if node.kind.gpus}
        return Partition(queue, by_kind, minutes, sorted(with_gpus.difference(queue.split(","))))

    def memory_limit(self, queue: str | None) -> MemoryLimit | None:
        """Returns the most memory that a job may ask for in these partitions, or None if nothing says."""
        limits = (_limit(line) or _limit(self._show("show", "config")) for line in self._settings(queue))
        return min(filter(None, limits), default=None)

    def cpu_limit(self, queue: str | None) -> int | None:
        """Returns the most CPUs of a node that a job may have in these partitions, or None if there is no limit."""
        limits = (slurm_text.field(line, "MaxCPUsPerNode") for line in self._settings(queue))
        return min((int(limit) for limit in limits if limit.isdecimal()), default=None)

    def job_limit(self, queue: str | None, directives: Sequence[str]) -> int:
        """Returns how many jobs like this one the user may have, waiting or running. 0 if Slurm names no limit.

        A site's plug-in may give the job another QOS or account than these options do.
        """
        config = self._show("show", "config")
        if not re.search(r"^AccountingStorageEnforce\s*=.*(limits|safe|all)", config, re.MULTILINE):
            return 0
        settings = next(iter(self._settings(queue)), "")
        cluster = re.search(r"^ClusterName\s*=\s*(\S+)", config, re.MULTILINE)
        listed = self._accounting(
            ["user", getpass.getuser(), "withassoc"],
            "DefaultAccount,Cluster,Account,Partition,DefaultQOS,MaxSubmit",
        )
        account = slurm_text.option(directives, "--account", "-A")
        # An association with the job's partition comes before the general one.
        associations = {
            partition: (qos, most)
            for default, at, of, partition, qos, most in listed
            if of == (account or default).lower() and cluster and at == cluster[1]
        }
        general = associations.get("", ("", ""))
        default_qos, of_association = associations.get(slurm_text.field(settings, "PartitionName"), general)
        of_qos = {row[0]: row[1] for row in self._accounting(["qos"], "Name,MaxSubmitJobsPerUser")}
        qos = slurm_text.option(directives, "--qos", "-q") or default_qos or "normal"
        # In Slurm's order: the first that is set counts.
        limits = (of_qos.get(slurm_text.field(settings, "QoS"), ""), of_qos.get(qos, ""), of_association)
        return next((int(limit) for limit in limits if limit.isdecimal()), 0)

    def gives_whole_nodes(self, queue: str | None) -> bool:
        """Returns whether a job in these partitions gets whole nodes, whatever it asks for."""
        modes = {slurm_text.field(line, "OverSubscribe") for line in self._settings(queue)}
        is_linear = re.search(r"^SelectType\s*=\s*select/linear", self._show("show", "config"), re.MULTILINE)
        return modes == {"EXCLUSIVE"} or bool(is_linear)

    def reserved_memory(self, node: str) -> int:
        """Returns the megabytes of a node that the site keeps for the system."""
        return slurm_text.megabytes(slurm_text.field(self._show("show", "node", node), "MemSpecLimit"))

    def has_slingshot(self) -> bool:
        return bool(re.search(r"^SwitchType\s*=\s*\S*slingshot", self._show("show", "config"), re.MULTILINE))

    def _counts_caches_as_sockets(self) -> bool:
        config = self._show("show", "config")
        return bool(
            re.search(r"^SlurmdParameters\s*=.*l3cache_as_socket", config, re.MULTILINE | re.IGNORECASE)
        )

    def _settings(self, queue: str | None) -> list[str]:
        """Returns scontrol's line for each of these partitions, or for the default one."""
        lines = self._show("--all", "--oneliner", "show", "partition").splitlines()
        if queue:
            return [line for line in lines if slurm_text.field(line, "PartitionName") in queue.split(",")]
        return [line for line in lines if slurm_text.field(line, "Default") == "YES"]

    def _accounting(self, what: Sequence[str], columns: str) -> list[list[str]]:
        reply = self._slurm.ask(
            ["sacctmgr", "--noheader", "--parsable2", "show", *what, f"format={columns}"], 5
        )
        rows = (line.split("|") for line in reply.out.splitlines())
        return [row for row in rows if len(row) == columns.count(",") + 1]

    def _show(self, *arguments: str) -> str:
        return self._slurm.ask(["scontrol", *self._options, *arguments], 20).out


def _limit(text: str) -> MemoryLimit | None:
    found = re.search(r"\bMaxMemPer(Node|CPU)\s*=\s*([1-9]\d*)", text)
    return MemoryLimit(int(found[2]), found[1] == "CPU") if found else None
