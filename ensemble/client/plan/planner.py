"""Simulates a run with the pilot's scheduler, without a job and without a session.

No task says how long it takes, so all are taken to take equally long: those that start together end together, and
the next wave starts on the idle job. The first wave does not depend on that rule.
"""

from dataclasses import replace

from ensemble.client.job import target
from ensemble.client.job.request import RunRequest
from ensemble.client.plan.waste import Waste
from ensemble.client.plan.waves import simulate
from ensemble.journal.jobs import job_directory
from ensemble.journal.records import GroupsDefined, PipelineAdded
from ensemble.journal.state import SessionState
from ensemble.launching import choice, task_launch
from ensemble.session import job_script, store
from ensemble.session.directory import Session
from ensemble.views.planned import Plan, survey
from launch_methods.base import Site
from resource_configs.errors import suggest


def make(request: RunRequest, session: Session | None = None, job: int = 1) -> Plan:
    """Returns the plan for a job of this number in a `session`, which by default is a new one."""
    job_plan = target.resolve(request, here=False)
    state = SessionState(PipelineAdded(0, pipeline) for pipeline in request.workflow.pipelines)
    state.apply(GroupsDefined(0, request.workflow.groups))
    config = job_plan.config
    shapes = [task.spec.shape for task in state.tasks.values()]
    chosen, asked = choice.predicted(config, job_plan.method, job_plan.rules, shapes)
    (method, settings, caveat), node_local, rules = chosen
    warnings = list(job_plan.warnings)
    if caveat and any(map(rules.launches, shapes)):
        warnings.append(caveat)
    if node_local and node_local.warning:
        warnings.append(node_local.warning)

    session = session or Session(store.proposed(config.name, job_plan.scratch))
    site = Site(settings, job_plan.nodes, str(session.shared), config.origin, config.job.system)
    if config.job.system == "slurm" and dict(settings.replace_options).get("--gres", "--gres"):
        site = _with_step_gpus(site)
    files = session.job_files(job_directory(job))
    service = str(files.directory / "service")
    if method.service(site, config.job.system, service):
        site = replace(site, service=service)
    waves = simulate(state, job_plan.nodes, rules)
    plan = Plan(
        config,
        state,
        site,
        method,
        not rules.launch_all,
        task_launch.session_variables(
            session.name, str(session.directory), config.resource, None, str(files.deadline_file)
        ),
        job_script.render(config.job, session, job, config.origin),
        waves,
        *survey(waves, next(iter(job_plan.nodes.values()))),
        on_one_node=node_local,
        entry_graph=request.workflow.entry_graph,
    )
    machine = target.machine_of(request.resource, request.origin, request.resource_place)
    plan.warnings = warnings + (Waste(plan, rules, machine).warnings() if waves else [])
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
