"""The resource descriptions of whole runs."""

from tests.support.needs import need

LOCAL = {"resource": "local.localhost", "cpus": 8, "launch_method": "fork"}
SLURM = {"resource": "generic.slurm", "nodes": 2, "walltime": 5, "mpi": "pmix"}


def for_launcher(request):
    """For a fixture whose parameter is `fork`, `srun` or the command of an mpirun."""
    if request.param == "srun":
        request.getfixturevalue("slurm")
        return SLURM
    if request.param == "fork":
        return LOCAL
    need(request.param)
    return {"resource": "local.localhost", "cpus": 8, "launcher_command": request.param}
