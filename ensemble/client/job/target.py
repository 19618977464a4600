"""Turns a resource description into the job that will be submitted. All that can be refused is refused here."""

import contextlib
import dataclasses
import os
import re
import shutil
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path

from msgspec.structs import replace

from ensemble import paths
from ensemble.batch import local, slurm_text
from ensemble.batch.base import BatchError
from ensemble.batch.environment import outer_rank
from ensemble.batch.registry import SYSTEMS
from ensemble.batch.slurm_text import partition_for
from ensemble.client import files
from ensemble.client.job import chains, durations, fit, localhost, pitfalls, shared_nodes
from ensemble.client.job.admission import Admission, JobAdmission, fit_beside
from ensemble.client.job.request import RunRequest
from ensemble.exceptions import Refused
from ensemble.journal.records import FORMAT
from ensemble.launching import choice, nodes
from ensemble.model.job import JobRequest, Limits, NodePart
from ensemble.model.shape import WHOLE_GPU, Shape
from ensemble.scheduler.rules import Rules
from ensemble.session.config import Config, Sizing
from ensemble.text import count
from ensemble.worker.probe import probe
from ensemble.workflow.resource import ResourceDescription
from ensemble.workflow.sweeps import walks
from launch_methods.base import LaunchMethod, Settings, Site
from launch_methods.registry import METHODS
from resource_configs.catalog import load_machine
from resource_configs.directives import project_directives, site_directives
from resource_configs.errors import ConfigError
from resource_configs.own_options import header_lines
from resource_configs.queues import choose_queue
from resource_configs.schema import BATCH_SYSTEM_OF, Machine, QueueSpec
from resource_configs.scratch import expand_scratch
from resource_configs.topology import Topology

_MOST_NODES = 100_000


@dataclass
class JobPlan:
    """Describes the job that a `RunRequest` gets: the session's settings, its nodes, and its launcher."""

    request: RunRequest
    config: Config
    setting: fit.Setting
    nodes: Mapping[str, Topology]
    """As far as they are known before the job starts."""
    method: LaunchMethod
    rules: Rules
    scratch: Path | None
    admission: Admission
    warnings: list[str] = field(default_factory=list)
    pools: Mapping[str, "JobPlan"] = field(default_factory=dict)
    """The largest job of each pool, if the session has any. The job that is described here is then the first one's."""


def machine_of(wanted: ResourceDescription, origin: Path, place: str) -> Machine:
    """Loads the machine that a resource description names, for its queue and with its launch method."""
    with errors_at(place):
        machine = _for_the_queue(load_machine(wanted.resource, origin), wanted)
        system, method = machine.batch.system, wanted.launch_method
        if method and (needed := BATCH_SYSTEM_OF.get(method, system)) != system:
            raise Refused(
                f"launch_method: {method} works only in {needed} jobs, and {machine.name} has none. "
                f"Remove it to use {machine.launch.method}."
            )
        return machine.with_launch_method(method) if method else machine


def _for_the_queue(machine: Machine, wanted: ResourceDescription) -> Machine:
    """Leaves the nodes to Slurm where the file does not describe the queue, or that of the job that this is in."""
    options = [*machine.batch.extra_options, *wanted.batch_options]
    asked = machine.for_queue(partition_for(options, wanted.queue or machine.batch.queue))
    if not wanted.new_job and (partition := os.environ.get("SLURM_JOB_PARTITION")):
        asked = asked.for_queue(partition)
    # Like generic.slurm, such a queue should need nothing but Slurm.
    if asked is not machine and asked.launch.method == "ibrun" and not wanted.launcher_command:
        return asked if shutil.which(asked.launch.command or "ibrun") else asked.with_launch_method("srun")
    return asked


def resolve(request: RunRequest, here: bool = True) -> JobPlan:
    """Returns the job for a request, or raises `Refused`.

    With `here` false, as for a plan, the machine's batch system and launcher need not be present.
    """
    if request.resource.has_pools:
        from ensemble.client.job import pools  # It builds on this module, and most runs are spared it.

        return pools.resolve(request, here)
    return _Resolver(
        dataclasses.replace(request, max_allocations=request.max_allocations or 1), here
    ).resolve()


def resolve_pool(request: RunRequest, here: bool, host: localhost.Localhost | None) -> tuple[JobPlan, Sizing]:
    """Returns a pool's largest job, and how to size others. The request's tasks only size it, and are not checked.

    `host` is the pool's part of this computer, if it runs here.
    """
    resolver = _Resolver(request, here, is_pool=True, host=host)
    job_plan = resolver.resolve()
    return job_plan, resolver.sizing(job_plan.nodes)


def check_workflow(request: RunRequest, admission: Admission) -> list[str]:
    """Refuses a task that cannot run or lacks a file, and returns the warnings about the others."""
    workflow = request.workflow
    admission.check(workflow.pipelines, workflow.place)
    return [*files.check(workflow, request.origin), *pitfalls.warnings(workflow.pipelines, request.origin)]


def scratch_sessions(machine: Machine, project: str | None) -> Path | None:
    """Returns the sessions' directory in the machine's scratch; None where that is absent, as on a laptop."""
    path = expand_scratch(machine, os.environ, project)
    if path and (os.path.isdir(path) or os.access(os.path.dirname(path.rstrip("/")), os.W_OK)):
        return paths.absolute(path) / "ensemble-sessions"
    return None


@contextlib.contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Turns the block's errors into refusals that begin with `place`."""
    try:
        yield
    except (ConfigError, Refused, BatchError) as error:
        raise Refused(f"{place}{error}") from None


class _Resolver:
    """Works out one `JobPlan` step by step: the nodes, the launcher, the checks of the tasks, and the settings."""

    def __init__(
        self, request: RunRequest, here: bool, is_pool: bool = False, host: localhost.Localhost | None = None
    ) -> None:
        self.request = request
        self.is_pool, self.host = is_pool, host
        self.wanted = request.resource
        self.here = here
        self.machine = machine = machine_of(request.resource, request.origin, request.resource_place)
        self.system = SYSTEMS[machine.batch.system]
        pipelines = request.workflow.pipelines
        self.shapes = walks.shape_counts(walks.all_models(pipelines))
        self.services = [task.shape for task, _ in walks.all_models(p for p in pipelines if p.services)]
        self.warnings = list(request.warnings)
        launch, wanted = machine.launch, self.wanted
        self.settings = Settings(
            method=launch.method,
            command=wanted.launcher_command or launch.command,
            options=tuple(launch.options if wanted.launcher_options is None else wanted.launcher_options),
            mpi=wanted.mpi or launch.mpi,
            gpu_variable=machine.gpus.variable,
            gpu_numbering=machine.gpus.numbering,
            local_scratch=machine.local_scratch or "",
            node_local_mpi=wanted.node_local_mpi,
            replace_options=tuple(launch.replace_options.items()),
            network=machine.network,
        )
        self.method = METHODS[launch.method]
        self.limits = Limits(launch.max_concurrent, launch.max_per_node, machine.max_multi_node)
        self.share_cores = machine.share_cores if wanted.share_cores is None else wanted.share_cores
        self.shares_gpus = any(0 < rank.gpus < WHOLE_GPU for shape in self.shapes for rank in shape.groups)
        self.topology: Topology | None = None
        self.directives: tuple[str, ...] = ()
        self.users_options = (*machine.batch.options, *machine.batch.extra_options, *wanted.batch_options)
        self.smt: int | None = None
        self.queue = ""
        self.part: NodePart | None = None
        self.shared_node: Topology | None = None

    def resolve(self) -> JobPlan:
        machine, wanted, request = self.machine, self.wanted, self.request
        with errors_at(request.resource_place):
            setting, granted = self._nodes()
            launcher_check = self._check_launcher(setting)
        minutes = None if setting == "attached" else wanted.walltime
        admission = JobAdmission(
            site=self._site(granted),
            method=self.method,
            rules=self._rules(),
            machine=machine.name,
            setting=setting,
            minutes=minutes,
            launcher_check=launcher_check,
            shared_node=self.shared_node,
        )
        if not self.is_pool:
            self.warnings += check_workflow(request, admission)
            with errors_at(request.resource_place):
                admission.check_steps(self.shapes, machine.launch.max_steps)
        name = request.title
        queue = machine.batch.queues.get(self.queue, QueueSpec())
        job = JobRequest(
            system=self.system.name,
            name=re.sub(r"[^A-Za-z0-9_.-]+", "-", wanted.job_name or name).strip("-.")[:60] or "ensemble",
            nodes=len(granted),
            minutes=minutes,
            smt=self.smt,
            directives=self.directives,
            submit_by=machine.batch.submit_by,
            launch_node=machine.batch.launch_node,
            setup=(*machine.setup, *wanted.setup),
            poll_seconds=machine.batch.poll_seconds,
            replace_options=tuple(machine.batch.replace_options.items()),
            machine=machine.reference,
            users_options=self.users_options,
            submit_from_jobs=machine.batch.submit_from_jobs,
            queue=self.queue,
            max_submitted=queue.max_submitted,
            allows_chains=queue.allows_chains,
            part=self.part,
        )
        may_chain = setting != "attached" and (
            queue.allows_chains or self.is_pool
        )  # The scaler sees to pools.
        config = Config(
            format=FORMAT,
            name=name,
            created=time.time(),
            resource=machine.name,
            origin=str(request.origin),
            job=job,
            launch=self.settings,
            topology=self.topology,
            share_cores=self.share_cores,
            on_failure=request.on_failure,
            limits=self.limits,
            worker_options=tuple(machine.launch.worker_options),
            mps=self.shares_gpus and machine.gpus.mps == "daemon",
            idle_seconds=request.idle_seconds,
            max_allocations=request.max_allocations if may_chain else 1,
            max_failures=request.max_failures,
            sizing=self.sizing(granted) if setting == "submitted" and request.max_allocations > 1 else None,
            shared_data=files.parse("shared_data", request.workflow.shared_data),
            outputs=files.parse("outputs", request.workflow.outputs),
            keeps_open=request.keeps_open,
            options=request.options,
            adaptive=bool(request.idle_seconds and not request.keeps_open)
            or any(stage.callback and stage.tasks for p in request.workflow.pipelines for stage in p.stages),
            sid=request.sid,
            incremental=request.incremental,
            wanted=wanted.model_dump(exclude_defaults=True),
        )
        node = next(iter(granted.values()))
        if not self.is_pool:
            self.warnings += [] if setting == "attached" else chains.warnings(config, request.max_allocations)
            self.warnings += durations.warnings(request.workflow, config, node, self._rules())
        return JobPlan(
            request=request,
            config=config,
            setting=setting,
            nodes=granted,
            method=self.method,
            rules=self._rules(),
            scratch=self._scratch(),
            admission=admission,
            warnings=self.warnings,
        )

    def _nodes(self) -> tuple[fit.Setting, Mapping[str, Topology]]:
        machine, wanted = self.machine, self.wanted
        if machine.batch.system == "local":
            described = machine.topology(wanted.smt, wanted.gpu_unit) if machine.node else None
            host = self.host or localhost.describe(wanted, probe(), described)
            variable = machine.gpus.variable or host.gpu_variable
            self.settings = replace(
                self.settings, pin=host.pin, gpu_variable=variable, gpu_numbering=host.gpu_numbering
            )
            if host.warning:
                self.warnings.append(host.warning)
            self.topology, self.smt = host.topology, host.topology.threads_per_core
            return "local", {local.node_name(): host.topology}
        self.smt = machine.smt_level(wanted.smt or _smt_from_environment())
        if machine.node or wanted.gpu_unit == "tile":
            self.topology = machine.topology(self.smt, wanted.gpu_unit)
        job = self.system.current_job() if self.here and not wanted.new_job else None
        if self.system.name == "slurm" and machine.node is None and machine.network is None:
            self._ask_for_the_network(is_in_a_job=bool(job))
        if job:
            return "attached", self._nodes_of_the_current_job(job)
        return "submitted", self._nodes_to_ask_for()

    def _nodes_of_the_current_job(self, job: str) -> Mapping[str, Topology]:
        if rank := outer_rank():
            raise Refused(
                f"this process is rank {rank} of a launch in job {job}, and each rank would run all tasks on the "
                "same cores and GPUs. Only rank 0 goes on. Start the run without srun or mpirun, or with `-n 1`."
            )
        allocation = self.system.allocation(self.machine.batch.launch_node)
        if self.wanted.nodes not in (None, len(allocation.nodes)):
            size = count(len(allocation.nodes), "node")
            self.warnings.append(
                f"This runs inside job {job}, and uses its {size}, not {self.wanted.nodes}. "
                "Set `new_job: true` to submit a job from here."
            )
        if self.system.name == "slurm" and os.environ.get("SLURM_HET_SIZE", "1") != "1":
            self.warnings.append(
                f"Job {job} is one part of a heterogeneous job, and tasks run only on that part's "
                f"{count(len(allocation.nodes), 'node')}. To use all nodes, ask for them in one part."
            )
        granted = {
            name: nodes.granted(self.topology, grant, None, self.smt)
            for name, grant in allocation.nodes.items()
        }
        node = next(iter(granted.values()))
        if self._needs_gpus() and len(node.usable_cores) < len(node.gpus) and not self.share_cores:
            self.warnings.append(
                f"Job {job} has {count(len(node.usable_cores), 'core')} for {len(node.gpus)} GPUs on a node. Each "
                "rank takes a core, so some GPUs may stay idle. Give the job more cores, or set `share_cores: true`."
            )
        return granted

    def _needs_gpus(self) -> bool:
        return bool(self.wanted.gpus) or any(rank.gpus for shape in self.shapes for rank in shape.groups)

    def _nodes_to_ask_for(self) -> Mapping[str, Topology]:
        machine, wanted = self.machine, self.wanted
        if wanted.walltime is None:
            raise Refused(f"walltime: a job on {machine.name} needs one. Give it in minutes.")
        project = project_directives(machine, wanted.project)
        if self.system.name == "slurm":
            from ensemble.client.job.slurm_request import SlurmRequest  # Other machines are spared it.

            needs = SlurmRequest(
                machine=machine,
                wanted=wanted,
                users_options=self.users_options,
                shapes=self.shapes,
                rules=self._rules(),
                smt=self.smt,
                needs_gpus=self._needs_gpus(),
                count_nodes=self._node_count,
            )
            node, number, of_the_cluster, offer = needs.nodes(self.topology, wanted.walltime, self.here)
            self.warnings += needs.warnings
        else:
            assert self.topology is not None, "only Slurm describes nodes"
            node, number, of_the_cluster = self.topology, self._node_count(self.topology), []
            offer = None if wanted.exclusive else shared_nodes.Offer(node, node)
        if wanted.alloc_flags and machine.batch.system != "lsf":
            raise Refused("system_architecture: `options` are LSF's -alloc_flags. Use `batch_options` here.")
        uses_scratch = any(rank.scratch_mb for shape in self.shapes for rank in shape.groups)
        more = [
            *(machine.batch.local_scratch_options if uses_scratch else ()),
            *(f"-alloc_flags {flag}" for flag in wanted.alloc_flags),
            *wanted.batch_options,
        ]
        queue = choose_queue(machine, wanted.queue, number, wanted.walltime)
        self.queue = self._counting_queue(queue.name)
        if offer:
            node = self._part_of(offer, number)
        own = (*project, *queue.directives, *of_the_cluster)
        self.directives = (
            *header_lines(own, tuple(machine.batch.replace_options.items())),
            *site_directives(
                machine, self.smt, self.shares_gpus, more, self.part.gpus if self.part else None
            ),
        )
        return fit.alike(node, number)

    def _part_of(self, offer: shared_nodes.Offer, number: int) -> Topology:
        """Settles what the job asks of each of `number` shared nodes, and returns that as a node."""
        shared_nodes.check_site(self.machine, self.system, self.queue, number, self.users_options)
        node, self.part = shared_nodes.SharedJob(
            self.wanted, offer, number, self._shapes_of_tasks(), self.services, self._rules()
        ).part()
        self.shared_node = offer.most
        if self.topology:
            self.topology = shared_nodes.within(self.topology, self.part)
        return node

    def _counting_queue(self, chosen: str | None) -> str:
        """Returns the queue whose limits on jobs apply. The user's own options may select another than `chosen`."""
        if self.system.name != "slurm":
            return chosen or ""
        qos = slurm_text.option(self.users_options, "--qos", "-q") or ""
        return qos if qos in self.machine.batch.queues else partition_for(self.users_options, chosen) or ""

    def _ask_for_the_network(self, is_in_a_job: bool) -> None:
        from ensemble.batch.slurm_cluster import SlurmCluster
        from ensemble.client.job.slurm_request import cluster_for

        if (SlurmCluster() if is_in_a_job else cluster_for(self.users_options)).has_slingshot():
            self.machine = self.machine.model_copy(update={"network": "slingshot"})
            self.settings = replace(self.settings, network="slingshot")
            self.limits = replace(self.limits, multi_node=self.machine.max_multi_node)

    def _node_count(self, node: Topology) -> int:
        """Returns how many such nodes the job needs: as asked for, or enough for its largest task and services."""
        wanted = self.wanted
        if wanted.gpus and not node.gpus:
            raise Refused(
                f"gpus: the nodes of {self.machine.name} have none. Choose another queue or machine."
            )
        asked = (
            ("cpus", wanted.cpus, len(node.usable_cpus)),
            ("gpus", wanted.gpus, len(node.gpus)),
            ("memory", wanted.memory, node.memory_mb),
        )
        needs = {key: ceil(amount / each) for key, amount, each in asked if amount and each}
        for key, needed in needs.items():
            if wanted.nodes and needed > wanted.nodes:
                raise Refused(
                    f"{key}: that takes {needed} nodes, but `nodes` is {wanted.nodes}. Keep one of the two."
                )
        if not (wanted.nodes or wanted.cpus or wanted.gpus):
            rules = self._rules()
            needs["tasks"] = max(
                (fit.nodes_for_whole_cores(shape, node, rules) or 1 for shape in self.shapes), default=1
            )
            if self.services:
                needs["tasks"] = fit_beside(
                    self.services, self._shapes_of_tasks(), node, rules, needs["tasks"]
                )
        if (number := wanted.nodes or max(needs.values())) > _MOST_NODES:
            raise Refused(f"the job would have {number:,} nodes, more than any machine. Check the numbers.")
        return number

    def _shapes_of_tasks(self) -> set[Shape]:
        """Returns the shapes of all that are no services."""
        return set(self.shapes - Counter(self.services))

    def _rules(self) -> Rules:
        return choice.assumed_rules(
            self.method, self.settings, self.system.name, self.share_cores, self.limits
        )

    def _site(self, granted: Mapping[str, Topology]) -> Site:
        return Site(self.settings, granted, "/", str(self.request.origin), self.system.name)

    def _check_launcher(self, setting: fit.Setting) -> choice.EarlyCheck:
        has_setup = bool(self.machine.setup or self.wanted.setup)
        check = choice.EarlyCheck(self.settings, setting == "local", setting == "submitted", has_setup)
        self.method = check.method(self.shapes, on_the_machine=bool(self.here))
        if self.settings.method == "fork" and any(shape.mpi and shape.ranks > 1 for shape in self.shapes):
            self.warnings.append("`fork` starts ranks without MPI between them: each is rank 0 of 1 to MPI.")
        return check

    def sizing(self, granted: Mapping[str, Topology]) -> Sizing:
        """Returns what it takes to size a further job, which has to stay in the same queue."""

        def queue(number: int) -> object:
            with contextlib.suppress(ConfigError):
                return choose_queue(
                    self.machine, self.wanted.queue, number, self.wanted.walltime or 0
                ).directives
            return None

        own = queue(len(granted))
        least = bisect_left(range(1, len(granted)), True, key=lambda number: queue(number) == own) + 1
        return Sizing(next(iter(granted.values())), self._rules(), least)

    def _scratch(self) -> Path | None:
        if path := scratch_sessions(self.machine, self.wanted.project):
            return path
        if self.machine.scratch and self.here and not os.environ.get("ENSEMBLE_SESSIONS"):
            named = expand_scratch(self.machine, os.environ, self.wanted.project) or self.machine.scratch
            self.warnings.append(
                f"The scratch directory {named} is not there, so the session is in "
                "./sessions. The compute nodes must be able to write to it; ENSEMBLE_SESSIONS moves it."
            )
        return None


def _smt_from_environment() -> int | None:
    if not (text := os.environ.get("RADICAL_SAGA_SMT", "").strip()):
        return None
    if not (text.isdecimal() and int(text)):
        raise Refused(
            f"RADICAL_SAGA_SMT is {text!r}, which is no SMT level. Set it to 1, 2 or 4, or unset it."
        )
    return int(text)
