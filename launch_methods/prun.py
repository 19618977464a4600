"""PRRTE: one set of daemons for the whole job (a DVM), to which prun hands each task."""

from collections.abc import Sequence

from launch_methods.base import BASH, Call, LaunchMethod, Request, Service, Site, Verdict, one_rank_a_node
from launch_methods.mpirun import SLURM_STEP, OpenMpi5
from launch_methods.shell import join, quote
from launch_methods.srun import INHERITED_OPTIONS

_URI = "dvm.uri"
_START = """\
#!/bin/bash
# prte writes its address before the other nodes have joined, so only its own word means ready.
{prte} | while IFS= read -r line; do
    printf '%s\\n' "$line"
    [[ $line != *"DVM ready"* ]] || : >{ready}
done
exit "${{PIPESTATUS[0]}}"
"""


class Prun(LaunchMethod):
    name = "prun"
    program = "prun"
    rank_variable = "PMIX_RANK"

    def call(self, request: Request, site: Site) -> Call:
        layout = request.layout
        argv = [
            *self.head(site),
            *("--dvm-uri", f"file:{site.service}/{_URI}"),
            *("--host", ",".join(f"{node}:{len(slots)}" for node, slots in layout.nodes())),
            *("--map-by", "slot:oversubscribe", "--bind-to", "none", "-n", str(layout.size)),
            *request.rank_command,
        ]
        return Call(argv)

    def workers(self, site: Site, command: Sequence[str]) -> Call | None:
        return one_rank_a_node(self, site, command)

    def service(self, site: Site, batch_system: str, directory: str) -> Service | None:
        script, ready = f"{directory}/dvm.sh", f"{directory}/dvm.ready"
        # The prte that was installed with the user's prun.
        folder, slash, _ = self.head(site)[0].rpartition("/")
        prte = (f"{folder}{slash}prte", "--hostfile", "dvm.hosts", "--report-uri", f"{directory}/{_URI}")
        files = {
            script: _START.format(prte=join(prte), ready=quote(ready)),
            f"{directory}/dvm.hosts": "".join(
                f"{name} slots={len(node.usable_cpus)}\n" for name, node in site.nodes.items()
            ),
        }
        enter = f"cd -- {quote(directory)} || exit"
        return Service(Call((BASH, script), SLURM_STEP, INHERITED_OPTIONS, files, before=[enter]), ready)

    def verdict(self, stderr: str) -> Verdict | None:
        return OpenMpi5().verdict(stderr)
