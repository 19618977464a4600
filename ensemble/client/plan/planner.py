"""Simulates a run with the pilot's scheduler, without a job and without a session.

No task says how long it takes, so all are taken to take equally long: those that start together end together, and
the next wave starts on the idle job. The first wave does not depend on that rule.
"""

from dataclasses import replace

from ensemble.client.job import target
from ensemble.client.job.admission import PoolAdmission
from ensemble.client.job.request import RunRequest
from ensemble.client.job.target import JobPlan
from ensemble.client.plan import pools
from ensemble.client.plan.waste import Waste
from ensemble.client.plan.waves import simulate
from ensemble.journal.jobs import job_directory
from ensemble.journal.records import GroupsDefined, PipelineAdded
from ensemble.journal.state import SessionState
from ensemble.launching import choice, task_launch
from ensemble.model.task import Sweep
from ensemble.session import job_script, store
from ensemble.session.directory import Session
from ensemble.views.planned import Plan, survey
from ensemble.workflow.compile import Workflow
from ensemble.workflow.sweeps import walks
from launch_methods.base import Site
from resource_configs.errors import suggest


def make(request: RunRequest, session: Session | None = None, job: int = 1) -> Plan:
    """Returns the plan for a job of this number in a `session`, which by default is a new one."""
    job_plan = target.resolve(request, here=False)
    session = session or Session(store.proposed(job_plan.config.name, job_plan.scratch))
    if job_plan.pools:
        return _of_pools(job_plan, session, job)
    return _of_job(job_plan, request.workflow, session, job)


def _of_pools(job_plan: JobPlan, session: Session, job: int) -> Plan:
    """Returns a plan that holds one for the largest job of each pool, with all the tasks that may go to it."""
    workflow, admission = job_plan.request.workflow, job_plan.admission
    assert isinstance(admission, PoolAdmission), "the session has pools"
    state = _state_of(workflow)
    allowed: dict[str, list[str]] = {}
    for stage in (stage for pipeline in workflow.pipelines for stage in pipeline.stages):
        for each in walks.sweeps_of(stage):
            task, own = (each.model, each.uids()) if isinstance(each, Sweep) else (each, [each.uid])
            allowed.update(dict.fromkeys(own, admission.pools_for(task)))
    plans, warnings = {}, list(job_plan.warnings)
    for number, (name, of_pool) in enumerate(job_plan.pools.items(), job):
        uids = {uid for uid, names in allowed.items() if name in names}
        plan = plans[name] = _of_job(of_pool, pools.part_of(workflow, uids), session, number)
        warnings += plan.warnings
        if name and not (uids or job_plan.config.expects_tasks):
            plan.notes.append(f"No task can go to the pool '{name}', so it gets no job.")
    return replace(
        next(iter(plans.values())),
        state=state,
        warnings=list(dict.fromkeys(warnings)),
        notes=list(dict.fromkeys(note for plan in plans.values() for note in plan.notes)),
        entry_graph=workflow.entry_graph,
        pools=plans,
        jobs=pools.first_jobs(workflow, job_plan.config),
    )


def _state_of(workflow: Workflow) -> SessionState:
    state = SessionState(PipelineAdded(0, pipeline) for pipeline in workflow.pipelines)
    state.apply(GroupsDefined(0, workflow.groups))
    return state


def _of_job(job_plan: JobPlan, workflow: Workflow, session: Session, job: int) -> Plan:
    request, config, state = job_plan.request, job_plan.config, _state_of(workflow)
    shapes = list(walks.shape_counts(walks.all_models(workflow.pipelines)).elements())
    chosen, asked = choice.predicted(config, job_plan.method, job_plan.rules, shapes)
    (method, settings, caveat), node_local, rules = chosen
    warnings = list(job_plan.warnings)
    if caveat and any(map(rules.launches, shapes)):
        warnings.append(caveat)
    if node_local and node_local.warning:
        warnings.append(node_local.warning)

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
        entry_graph=workflow.entry_graph,
    )
    machine = target.machine_of(request.resource, request.origin, request.resource_place)
    if waves:
        waste = Waste(plan, rules, machine)
        # A pool's jobs are only as large as their work, so the idle nodes of its largest are no waste.
        warnings += waste.of_ranks() if config.pools else waste.warnings()
    plan.warnings = warnings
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
