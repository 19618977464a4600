"""Prepares an edit for a session whose job is queued or running. That job keeps its size and its settings."""

import threading
from dataclasses import replace

from ensemble.client import resume
from ensemble.client.incremental.edit import Edit
from ensemble.client.job import target
from ensemble.client.job.request import RunRequest
from ensemble.client.session_client import SessionClient, has_another_client
from ensemble.exceptions import Refused
from ensemble.session import liveness
from ensemble.session.directory import Session
from ensemble.views import phrases
from ensemble.workflow.diff import Difference


def in_its_job(session: Session, request: RunRequest) -> RunRequest:
    """Returns the request with the resource that the session's present job has."""
    config, stored = session.config(), resume.stored_request(session)
    resource = stored.resource
    if config.job.system != "local":
        resource = resource.model_copy(update={"nodes": config.job.nodes, "cpus": None, "gpus": None})
    return replace(request, resource=resource, resource_place=stored.resource_place)


def check(session: Session, edit: Edit) -> list[str]:
    """Refuses an edit with a task that the session's job cannot run, and returns the warnings about the others."""
    if _changes_services(edit.difference):
        raise Refused(
            f"the services have changed, and they start only with a job. Wait for the end of the one that "
            f"{session.name} has now, or `ensemble cancel {phrases.handle(session)}`; finished tasks are kept."
        )
    try:
        return target.resolve(in_its_job(session, edit.to_run()), here=False).warnings
    except Refused as error:
        target.resolve(edit.to_run(), here=False)  # If no job could run it, then that is the news.
        raise Refused(
            f"{error}\nThat is for the job that {session.name} has now. Wait for its end, or "
            f"`ensemble cancel {phrases.handle(session)}`; finished tasks are kept."
        ) from None


def _changes_services(difference: Difference) -> bool:
    services = {task.uid for each in difference.pipelines if each.services for task in each.stages[0].tasks}
    return any(spec.uid in services for spec in difference.revision.tasks) or any(
        task.stage.pipeline.spec.services for task in difference.removed
    )


def prepare(client: SessionClient, edit: Edit, stop: threading.Event) -> list[str]:
    """Refuses an edit that the job cannot take, and puts in place what its tasks need. Returns the warnings."""
    session, request = client.session, edit.request
    client.check_takes_work()
    if session.config().sid and liveness.has_live_client(session):  # Its script would not know the new tasks.
        raise has_another_client(session)
    warnings = check(session, edit)
    stored = resume.stored_request(session)
    if not request.resource.has_pools:
        request = replace(request, max_allocations=request.max_allocations or 1)
    settings = ("resource", "on_failure", "max_failures", "max_allocations")
    if differing := [f"`{name}`" for name in settings if getattr(request, name) != getattr(stored, name)]:
        warnings.append(
            f"The session keeps its {' and '.join(differing)} until it has ended. The next incremental run after "
            "that takes the change."
        )
    request.workflow.prepare(stop)
    resume.take_lists(session, request, for_tasks=True)
    return warnings
