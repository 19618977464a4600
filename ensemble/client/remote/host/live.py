"""Finds the live sessions whose tasks still need files that an upload would replace."""

from collections.abc import Set
from pathlib import Path
from posixpath import normpath

from msgspec.structs import replace

from ensemble.client.incremental import finding
from ensemble.client.job import rehearse
from ensemble.client.job.request import RunRequest
from ensemble.client.remote import messages
from ensemble.client.remote.host.root import Root
from ensemble.client.remote.named_files import NamedFiles
from ensemble.exceptions import Refused
from ensemble.model.states import FINAL
from ensemble.session import store
from ensemble.session.directory import Session
from ensemble.views.observer import Observer, briefly
from ensemble.workflow.compile import Workflow
from ensemble.workflow.resource import THIS_COMPUTER, ResourceDescription


def users_of(places: Set[str], root: Root, origin: str) -> list[tuple[Session, set[str]]]:
    """Returns the sessions of the current directory and of `origin` that need some of the places, with those."""
    found = []
    for session in store.sessions(also_in=Path(origin)) if places else ():
        try:
            its_origin = session.config().origin
            if not root.path(its_origin) or briefly(session, lambda seen: seen.state.ended is not None):
                continue
            state = Observer(session).state
        except Refused:  # No job can go on in a session that cannot be read.
            continue
        named = NamedFiles(root.top, normpath(its_origin))
        for task in state.tasks.values():
            if task.state not in FINAL or task.cut_off:
                inputs = (each for each in task.spec.inputs if each.action == "link" or not task.staged)
                named.add_all(named.of_task(replace(task.spec, inputs=tuple(inputs))))
        if needed := named.files() & places:
            found.append((session, needed))
    return found


def session_to_go_on_in(purpose: messages.Purpose, origin: str) -> Session | None:
    """Returns the session that an incremental run will take, which ends and repeats the tasks that a change is for."""
    if not purpose.incremental:
        return None
    resource = ResourceDescription(resource=THIS_COMPUTER)
    request = RunRequest(purpose.title, Workflow([]), resource, Path(origin), "continue", "")
    return finding.session_for(request, purpose.session, rehearse.is_asked_for(purpose.rehearsal) or None)
