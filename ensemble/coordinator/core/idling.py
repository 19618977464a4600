"""Keeps a job that has nothing to do for a while, since its script or its user may bring more work."""

from collections.abc import Callable
from functools import partial

from ensemble.coordinator.core.policy import Policy
from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal.records import JobIdle
from ensemble.text import duration


class Idling:
    """Measures how long the job has had nothing to do, and calls `give_back` when it is to end for that."""

    def __init__(self, context: StepContext, policy: Policy, give_back: Callable[[], None]) -> None:
        self._context, self._policy, self._give_back = context, policy, give_back
        self._expects_work = policy.idle_seconds > 0
        self._since: float | None = None
        self._recorded = context.state.idle_until if context.state.pools else None
        """When the wait ends that an earlier coordinator has begun."""

    @property
    def is_idle(self) -> bool:
        return self._since is not None

    @property
    def expects_work(self) -> bool:
        return self._expects_work and not self._context.state.script_has_finished

    def on_nothing_to_do(self) -> None:
        if not self.expects_work:
            self._give_back()
        elif self._since is None:
            now = self._context.now
            since = now if self._recorded is None else self._recorded - self._policy.idle_seconds
            self._be_idle_since(min(now, since))

    def on_work(self) -> None:
        self._since = self._recorded = None

    def on_client_gone(self) -> None:
        self._expects_work = self._policy.keeps_open

    def on_new_client(self) -> None:
        self._expects_work = self._policy.idle_seconds > 0

    def leave_out(self, seconds: float) -> None:
        if self._since is not None:
            self._be_idle_since(self._since + seconds)

    def _be_idle_since(self, since: float) -> None:
        self._since, until = since, since + self._policy.idle_seconds
        # Two processes that took turns in recording it again would never let the time run out.
        if self._policy.keeps_open and self._recorded is None:
            self._context.record(JobIdle(self._context.now, until))
        self._context.at(until, partial(self._on_timeout, since))

    def _on_timeout(self, since: float) -> None:
        if self._since == since:
            message = f"The job was idle for {duration(self._policy.idle_seconds)} and has been given back"
            self._context.notice("idle", f"{message}; more work will get a new one. See `idle_timeout`.")
            self._give_back()
