"""Lists the launch methods by name."""

from launch_methods.base import LaunchMethod
from launch_methods.flux import FluxRun
from launch_methods.fork import Fork
from launch_methods.ibrun import Ibrun
from launch_methods.jsrun import Jsrun, JsrunFlags
from launch_methods.mpirun import OpenMpi
from launch_methods.pals import Pals
from launch_methods.prun import Prun
from launch_methods.srun import Srun

FORK = Fork()
# Which dialect `mpirun` speaks is known only where it runs: see `mpirun.dialect`.
METHODS: dict[str, LaunchMethod] = {
    method.name: method
    for method in (FORK, Srun(), OpenMpi(), Jsrun(), JsrunFlags(), Pals(), FluxRun(), Prun(), Ibrun())
}
