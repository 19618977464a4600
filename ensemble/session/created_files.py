"""Lists the files that the copies of a sweep create, without making a task of each."""

from collections.abc import Iterator
from functools import cache
from posixpath import join, normpath

from ensemble.model import copies
from ensemble.model.task import Sweep

CreatedFile = tuple[str, str, str]
"""The task's uid, the file's name in `creates`, and its path."""


def created_by(sweep: Sweep, shared: str) -> Iterator[CreatedFile]:
    """Yields the files of all copies, with the paths that `TaskState.created_files` would give."""
    if not (model := sweep.model).creates:
        return
    uids = copies.counted_uids(model.uid, sweep.size)
    places = zip(copies.parts(sweep, model.workdir), copies.parts(sweep, model.sandbox), uids, strict=True)
    absolute = cache(lambda place: join(normpath(join(shared, place)), ""))
    directories = [absolute(workdir or sandbox or uid) for workdir, sandbox, uid in places]
    for created in model.creates:
        for uid, directory, name in zip(uids, directories, copies.parts(sweep, created), strict=True):
            yield uid, name, name if name.startswith("/") else directory + name
