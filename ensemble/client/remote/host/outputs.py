"""Lists what a session has made on the user's side, for `fetch`."""

import contextlib
import os
import stat
from collections.abc import Iterator
from posixpath import join, normpath, relpath

import msgspec

from ensemble.client import files
from ensemble.client.inputs.deliveries import final_target, reaches_the_user
from ensemble.client.remote import messages, trees
from ensemble.client.remote.host.root import Root
from ensemble.model.states import DONE
from ensemble.model.task import Transfer
from ensemble.session import store
from ensemble.session.directory import Session
from ensemble.text import some
from ensemble.views.observer import Observer


class SessionOutputs:
    """Holds those files, by their names from the current directory, or else from the workflow's folder."""

    def __init__(self, session: Session, root: Root, directory: str) -> None:
        self._session, self._root = session, root
        self._config, self._state = session.config(), Observer(session).state
        self._origin = normpath(self._config.origin)
        self.base = directory if trees.is_within(self._origin, directory) else self._origin
        self._readable = [os.path.realpath(each) for each in (self.base, session.directory)]
        self._record = root.record()
        self._stamps: dict[str, str] = {}
        self._elsewhere: set[str] = set()
        self._beside: set[str] = set()
        self._warnings: list[str] = []

    def listing(self) -> messages.Outputs:
        session, state = self._session, self._state
        outputs = [each for each in self._config.outputs if reaches_the_user(each)]
        # The pilot copies them only after it has recorded the end, and may not get that far.
        is_missing = not all(os.path.lexists(self._target(each)) for each in outputs)
        is_copying = any(
            job.started and not session.job_files(job.directory).has_finished() for job in state.jobs[-1:]
        )
        if (
            (is_missing or is_copying)
            and state.ended is not None
            and not store.other_owner(session.directory)
        ):
            self._warnings += files.fetch_outputs(session, self._config.outputs, state)
        for place in {*map(self._target, outputs), *self._of_tasks()}:
            self._add(place)
        if self._root.path(self._origin) and self._tasks_reach_the_folder():
            self._add(self._origin, self._began_ns())
        notes = [f"{session.name} has not ended, so more may come."] if state.ended is None else []
        if self._elsewhere:
            notes.append(
                f"These stay on the host, as they lie or lead elsewhere: {some(sorted(self._elsewhere))}."
            )
        if self._beside:
            self._warnings.append(
                f"{some(sorted(self._beside))}: that is outside this folder. Fetch from one that holds it, and give "
                f"the session as {session.directory}."
            )
        stamps = dict(sorted(self._stamps.items()))
        return messages.Outputs(session.name, self._root.path(self.base), stamps, notes, self._warnings)

    def _of_tasks(self) -> Iterator[str]:
        shared = str(self._session.shared)
        for task in self._state.tasks.values():
            if task.spec.outputs and task.attempts:
                yield from map(self._target, filter(reaches_the_user, task.spec.outputs))
            if task.spec.creates and task.state == DONE:
                yield from map(normpath, task.created_files(shared))

    def _target(self, transfer: Transfer) -> str:
        place = join(self._origin, transfer.target.path)
        final = normpath(final_target(transfer, place, os.path.isdir(place)))
        # A directory that is there now may be the copy itself.
        may_be_the_copy = normpath(final_target(transfer, place)) != final
        return normpath(place) if may_be_the_copy and not os.path.lexists(final) else final

    def _tasks_reach_the_folder(self) -> bool:
        """Returns whether a task has run in the workflow's folder or knows its path, and so may have written there."""
        origin = msgspec.json.encode(self._origin)[1:-1]
        specs = (task.spec for task in self._state.tasks.values() if task.attempts)
        return any(
            origin in msgspec.json.encode((s.recipe, s.workdir, s.sandbox, s.stdout, s.stderr)) for s in specs
        )

    def _began_ns(self) -> int:
        """Returns when the session began, by this host's clock or by the file server's if that is behind."""
        times = [int(self._config.created * 1e9)]
        for entry in os.scandir(self._session.directory):
            with contextlib.suppress(OSError):
                times.append(entry.stat(follow_symlinks=False).st_mtime_ns)
        return min(times)

    def _add(self, top: str, since_ns: int = 0) -> None:
        if trees.is_within(top, str(self._session.directory)) or not os.path.lexists(top):
            return
        if not trees.is_within(top, self.base):
            if self._root.path(top):
                self._beside.add(relpath(top, self.base))
            else:
                self._elsewhere.add(top)
            return

        def is_wanted(place: str) -> bool:
            if since_ns and os.path.islink(place) and os.lstat(place).st_ctime_ns < since_ns:
                return False
            is_another_study = since_ns and os.path.isdir(f"{place}/sessions")
            return not (is_another_study or place == str(store.home())) and self._may_be_read(place)

        try:
            for place, status in trees.walk(top, is_wanted) if self._may_be_read(top) else ():
                if stat.S_ISREG(status.st_mode) and status.st_ctime_ns >= since_ns:
                    known, stamp = self._record.get(self._root.path(place)), trees.stamp_of(status)
                    if not (known and known.was_sent and known.stamp == stamp):
                        self._stamps[relpath(place, self.base)] = stamp
        except OSError as error:
            self._warnings.append(f"cannot read {error.filename} on the host: {error.strerror}.")

    def _may_be_read(self, place: str) -> bool:
        """Returns whether a place is no link, or one that stays within the folder and the session."""
        if not os.path.islink(place):
            return True
        real = os.path.realpath(place)
        if not (is_near := any(trees.is_within(real, each) for each in self._readable)):
            self._elsewhere.add(relpath(place, self.base))
        return is_near
