"""Shows a plan the files as an upload would leave them, while a live session goes on with them as they are."""

import os
from collections.abc import Iterable, Mapping

from ensemble.client.remote.host.root import OWN_FOLDER, Root
from ensemble.session.real_paths import upwards


def build(top: str, root: Root, changes: Mapping[str, str | None], directories: Iterable[str]) -> None:
    """Makes `top` look like the root, with links. `changes` gives a path's new file, or None if it is to be gone.

    Only the `directories`, and those on the way to a change, are real ones.
    """
    real = {each for path in (*map(os.path.dirname, changes), *directories) for each in upwards(path)} | {"/"}
    for directory in sorted(real - changes.keys()):
        os.makedirs(top + directory, exist_ok=True)
        place = root.place(directory)
        for name in os.listdir(place) if os.path.isdir(place) else ():
            path = os.path.join(directory, name)
            if not (path in real or path in changes or name in (OWN_FOLDER, "sessions")):
                os.symlink(root.place(path), top + path)
    for path, file in changes.items():
        if file:
            os.makedirs(os.path.dirname(top + path), exist_ok=True)
            os.symlink(file, top + path)
