"""A copy of the pilot's and the workers' code in the session, so that an upgrade cannot reach a queued job."""

import io
import sys
import zipfile
from pathlib import Path

import ensemble
import launch_methods
import resource_configs
from ensemble.session.directory import write_whole

_CLIENT_ONLY = {"cli", "client", "entk", "functions", "mirrors", "views", "workflow"}
_MAIN = """\
import sys

if sys.argv[1] == "worker":
    from ensemble.worker.main import main
else:
    sys.path += {path!r}
    from ensemble.pilot.main import main
sys.exit(main(sys.argv[2:]))
"""


def write(archive: Path) -> None:
    with zipfile.ZipFile(data := io.BytesIO(), "w", strict_timestamps=False) as output:
        # The client's search path is where the pilot finds msgspec and psutil.
        output.writestr("__main__.py", _MAIN.format(path=[str(Path(entry).absolute()) for entry in sys.path]))
        for package in (ensemble, launch_methods, resource_configs):
            root = Path(package.__path__[0])
            for file in sorted(root.rglob("*.py")):
                if file.relative_to(root).parts[0] not in _CLIENT_ONLY:
                    output.write(file, file.relative_to(root.parent))
    write_whole(archive, data.getvalue())


def command(archive: Path, role: str, *arguments: str) -> list[str]:
    """Isolated, since a `module load` may set PYTHONHOME or PYTHONPATH for another Python."""
    return [sys.executable, "-I", "-S", str(archive), role, *arguments]
