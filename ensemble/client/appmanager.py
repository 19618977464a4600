"""`AppManager`: runs a script's pipelines."""

import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from ensemble.client import rehearse, target
from ensemble.client.follow import Follower, Signals
from ensemble.client.mirror import Mirror
from ensemble.client.submit import submit
from ensemble.exceptions import EnTKError, Interrupted, Refused
from ensemble.session.config import OnFailure
from ensemble.views import summary
from ensemble.workflow import resource
from ensemble.workflow.compile import compile_objects
from ensemble.workflow.fields import validated
from ensemble.workflow.pipeline import Pipeline
from resource_configs.validation import Input, Line

_SERVER_OPTIONS = ("hostname", "port", "username", "password")

divert: Callable[[target.Order], None] | None = None
"""`ensemble plan` sets this to see a script's run in place of submitting it."""


class _Options(Input):
    name: Line | None = None
    on_failure: OnFailure = "continue"
    autoterminate: bool = True


class AppManager:
    """Set `resource_desc` and `workflow`, then call `run()`."""

    def __init__(self, **options: Any) -> None:
        if any([options.pop(key, None) for key in _SERVER_OPTIONS]):  # noqa: C419
            print(
                "note: hostname, port, username and password are not used: no server is needed.",
                file=sys.stderr,
            )
        self._options = validated(_Options, options, "AppManager")
        self.name = self._options.name
        self.sid: str | None = None
        self._resource_desc: Mapping[str, Any] | None = None
        self._workflow: Collection[Pipeline] | None = None

    @property
    def resource_desc(self) -> Mapping[str, Any] | None:
        return self._resource_desc

    @resource_desc.setter
    def resource_desc(self, description: Mapping[str, Any]) -> None:
        target.machine_of(resource.from_python(description)[0], Path.cwd(), "resource_desc: ")
        self._resource_desc = description

    @property
    def workflow(self) -> Collection[Pipeline] | None:
        return self._workflow

    @workflow.setter
    def workflow(self, pipelines: Collection[Pipeline]) -> None:
        compile_objects(pipelines)
        self._workflow = pipelines

    def run(self) -> None:
        """Returns when all pipelines have ended. A task that fails is no error; read its `state`."""
        if self._workflow is None:
            raise Refused("there is no workflow to run. Set `manager.workflow = [pipeline]` first.")
        workflow = compile_objects(self._workflow)
        wanted, warning = resource.from_python(self._resource_desc or {"resource": "local.localhost"})
        name = self.name or Path(sys.argv[0] if sys.argv else "").stem
        order = target.Order(name, workflow, wanted, Path.cwd(), self._options.on_failure, "resource_desc: ")
        if divert:
            divert(order)
            return
        where = rehearse.resolve_here(order) if rehearse.is_requested() else target.resolve(order)
        where.warnings += [warning] if warning else []
        signals = Signals()
        with signals.caught(term=where.setting != "submitted"):
            session = submit(workflow, where)
            self.sid = session.name
            mirror = Mirror(self._workflow, str(session.shared), self._options.on_failure)
            follower = Follower(session, signals, mirror.show)
            follower.follow()
        print(summary.render(session, follower.state), file=sys.stderr)
        if signals.interrupts:
            raise Interrupted("the user pressed Ctrl-C")
        if cause := follower.state.cause:
            raise EnTKError(
                f"the run ended early: {cause.message.splitlines()[0].partition('. The end of')[0]}"
            )

    def terminate(self) -> None:
        """The allocation ends with `run()`."""
