"""Simulates a run with the pilot's scheduler, without a job and without a session.

No task says how long it takes, so all are taken to take equally long: those that start together end together, and
the next wave starts on the idle job. The first wave does not depend on that rule.
"""

import contextlib
from dataclasses import replace

from ensemble.client.job import target
from ensemble.client.plan.waste import Waste
from ensemble.client.plan.waves import simulate
from ensemble.exceptions import Refused
from ensemble.journal.records import PipelineAdded
from ensemble.journal.state import SessionState
from ensemble.launching import launchers, nodes, task_launch
from ensemble.session import job_script, store
from ensemble.session.directory import Session
from ensemble.views.planned import Plan, survey
from launch_methods.base import Site
from launch_methods.registry import METHODS
from resource_configs.errors import suggest


def make(request: target.RunRequest) -> Plan:
    job_plan = target.resolve(request, here=False)
    state = SessionState(PipelineAdded(0, pipeline) for pipeline in request.workflow.pipelines)
    config = job_plan.config
    method = job_plan.method
    settings = config.launch
    rules = job_plan.rules
    warnings = list(job_plan.warnings)
    has_workers = not rules.launch_all
    # Where Slurm has described the nodes this is the cluster, so the launcher can be asked as the pilot will.
    asked = False
    if (job_plan.setting == "local" or config.topology is None) and not config.job.setup:
        with contextlib.suppress(Refused):  # A login node need not have the job's launcher.
            shapes = {task.spec.shape for task in state.tasks.values()}
            method, settings, warning = launchers.find(settings, shapes, job_plan.setting == "local")
            rules = nodes.rules(method, config.share_cores, config.limits, has_workers)
            if warning and any(map(rules.launches, shapes)):
                warnings.append(warning)
            asked = True

    node_local = None
    if has_workers and job_plan.setting != "local" and (asked or job_plan.rules.node_local_mpi):
        try:
            node_local = launchers.on_one_node(
                method, settings, (task.spec.shape for task in state.tasks.values())
            )
        except Refused:  # Only the job need have that mpirun.
            node_local = launchers.on_one_node(METHODS["mpirun"], launchers.own_settings(settings), ())
        if node_local and node_local.warning:
            warnings.append(node_local.warning)
    rules = rules._replace(node_local_mpi=node_local is not None)

    session = Session(store.proposed(config.name, job_plan.scratch))
    epoch = session.epoch(1)
    site = Site(settings, job_plan.nodes, str(session.shared), config.origin, config.job.system)
    if config.job.system == "slurm" and dict(settings.replace_options).get("--gres", "--gres"):
        site = _with_step_gpus(site)
    service = str(epoch.directory / "service")
    if method.service(site, config.job.system, service):
        site = replace(site, service=service)
    waves = simulate(state, job_plan.nodes, rules)
    plan = Plan(
        config,
        state,
        site,
        method,
        has_workers,
        task_launch.session_variables(session.name, str(session.directory), config.resource, None),
        job_script.render(config.job, session, epoch, config.origin),
        waves,
        *survey(waves, next(iter(job_plan.nodes.values()))),
        on_one_node=node_local,
    )
    machine = target.machine_of(request.resource, request.origin, request.resource_place)
    plan.warnings = warnings + Waste(plan, rules, machine).warnings()
    plan.notes = _notes(plan, asked)
    if (queue := request.resource.queue) and machine.batch.queues and queue not in machine.batch.queues:
        plan.notes.append(
            f"The file of {machine.name} does not list the queue '{queue}', so only the batch system can "
            f"check it and its limits. {suggest(queue, machine.batch.queues)}"
        )
    return plan


def _notes(plan: Plan, launcher_was_asked: bool) -> list[str]:
    notes = []
    if plan.config.topology is None:
        notes.append(
            "Slurm gives only the numbers of cores and GPUs. The pilot reads the real CPU ids and NUMA "
            "domains on the nodes, so those may differ from the ones here."
        )
    if plan.method.picks_cores:
        notes.append(
            f"{plan.method.name} picks the cores and GPUs itself, so only their numbers are certain. "
            "The session records where the ranks really land."
        )
    if plan.method.name == "mpirun" and not launcher_was_asked:
        notes.append(
            "The commands are those of Open MPI 4. The pilot uses those of the mpirun that it finds."
        )
    return notes


def _with_step_gpus(site: Site) -> Site:
    """Returns the site as the pilot will find it, where Slurm gives each step the GPUs that it names."""
    node = next(iter(site.nodes.values()))
    if not (cards := {gpu.device for gpu in node.gpus}):
        return site
    gres = dict.fromkeys(site.nodes, (("gpu", len(cards)),))
    return replace(site, gres=gres, step_lists_gpus=len(cards) == len(node.gpus))
