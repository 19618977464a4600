"""Prepares an edit for a session whose job is queued or running.

That job keeps its size and its settings. A session with pools takes the edited ones, for the jobs that are to come.
"""

import threading
from dataclasses import replace

from msgspec import structs

from ensemble.client import resume
from ensemble.client.incremental.edit import Edit
from ensemble.client.job import shared_nodes, target
from ensemble.client.job.live_admission import LivePools
from ensemble.client.job.request import RunRequest
from ensemble.client.job.target import JobPlan
from ensemble.client.session_client import SessionClient, cannot_write, has_another_client
from ensemble.exceptions import Refused
from ensemble.model.states import RUNNING
from ensemble.session import liveness
from ensemble.session.config import NO_IDLE_TIMEOUT, Config
from ensemble.session.directory import Session
from ensemble.views import phrases
from ensemble.workflow.diff import Difference


def in_its_job(session: Session, request: RunRequest) -> RunRequest:
    """Returns the request with the resource that the session's present job has."""
    config, stored = session.config(), resume.stored_request(session)
    if _takes_pools(config, request):
        return request
    if config.pools:
        request = replace(request, max_allocations=stored.max_allocations, idle_timeout=stored.idle_timeout)
    resource = stored.resource
    if config.job.system != "local" and not config.pools:
        resource = resource.model_copy(update=shared_nodes.size_of(config.job, config.job.nodes))
    return replace(request, resource=resource, resource_place=stored.resource_place)


def _takes_pools(config: Config, request: RunRequest) -> bool:
    """Returns whether both have pools, and on the same machine."""
    wanted = request.resource
    return bool(
        config.pools and wanted.has_pools and wanted.resource == (config.wanted or {}).get("resource")
    )


def check(session: Session, edit: Edit) -> JobPlan:
    """Refuses an edit with a task that the session's jobs cannot run, and returns their plan."""
    if _changes_services(edit.difference):
        raise Refused(
            f"the services have changed, and they start only with a job. Wait for the end of the one that "
            f"{session.name} has now, or `{phrases.command('cancel', session)}`; finished tasks are kept."
        )
    if (config := session.config()).pools:
        return _check_with_pools(session, config, edit)
    try:
        return target.resolve(in_its_job(session, edit.to_run()), here=False)
    except Refused as error:
        target.resolve(edit.to_run(), here=False)  # If no job could run it, then that is the news.
        raise Refused(
            f"{error}\nThat is for the job that {session.name} has now. Wait for its end, or "
            f"`{phrases.command('cancel', session)}`; finished tasks are kept."
        ) from None


def _check_with_pools(session: Session, config: Config, edit: Edit) -> JobPlan:
    """Returns the pools for all that is unfinished, since a task that is running may need another job too."""
    running = {task.spec.uid for task in edit.state.in_memory() if task.state == RUNNING}
    job_plan = resume.resolve_again(config, in_its_job(session, edit.to_run(also=running)), here=False)
    is_edited = _described(job_plan.request) != _described(resume.stored_request(session))
    if is_edited or not _is_admitted(config, edit):
        edit.pools = job_plan.config.pools
    return job_plan


def _described(request: RunRequest) -> object:
    return request.resource, request.max_allocations, request.idle_timeout or NO_IDLE_TIMEOUT


def _is_admitted(config: Config, edit: Edit) -> bool:
    """Returns whether the session's pools are large enough as they are. They were sized by other tasks."""
    try:
        LivePools(edit.state, config).check(edit.to_run().workflow.pipelines)
    except Refused:
        return False
    return True


def _changes_services(difference: Difference) -> bool:
    services = {task.uid for each in difference.pipelines if each.services for task in each.stages[0].tasks}
    return not services.isdisjoint(difference.revision.given_uids()) or any(
        task.stage.pipeline.spec.services for task in difference.removed
    )


def prepare(client: SessionClient, edit: Edit, stop: threading.Event) -> JobPlan:
    """Refuses an edit that the job cannot take, and puts in place what its tasks need. Returns its plan."""
    session, request = client.session, edit.request
    client.check_takes_work()
    if session.config().sid and liveness.has_live_client(session):  # Its script would not know the new tasks.
        raise has_another_client(session)
    job_plan = check(session, edit)
    stored = resume.stored_request(session)
    if not request.resource.has_pools:
        request = replace(request, max_allocations=request.max_allocations or 1)
    settings: tuple[str, ...] = ("resource", "on_failure", "max_failures", "max_allocations")
    if _takes_pools(session.config(), request):
        settings = ("on_failure", "max_failures")
    if differing := [f"`{name}`" for name in settings if getattr(request, name) != getattr(stored, name)]:
        job_plan.warnings.append(
            f"The session keeps its {' and '.join(differing)} until it has ended. The next incremental run after "
            "that takes the change."
        )
    request.workflow.prepare(stop)
    resume.take_lists(session, request, for_tasks=True)
    if edit.pools:
        _store_pools(session, job_plan.config)
    return job_plan


def _store_pools(session: Session, new: Config) -> None:
    """Keeps the edited pools for `ensemble resume`."""
    config = structs.replace(
        session.config(), pools=new.pools, wanted=new.wanted, max_allocations=new.max_allocations
    )
    try:
        session.write_config(config)
    except OSError as error:
        raise cannot_write(session, error) from None
