"""Starts ranks with PRRTE: one set of daemons for the whole job (a DVM), to which prun hands each task."""

from collections.abc import Sequence

from launch_methods.base import (
    BASH,
    LauncherCall,
    LaunchMethod,
    LaunchRequest,
    Service,
    Site,
    Verdict,
    one_rank_a_node,
)
from launch_methods.mpirun import HERE, OpenMpi5
from launch_methods.shell import join, quote
from launch_methods.slurm_steps import INHERITED_OPTIONS, step_variables

_URI = "dvm.uri"
_HOSTS_A_WORD = 1000  # Linux limits one argument to 128 KiB.
_START = """\
#!/bin/bash
# prte writes its address before the other nodes have joined, so only its own word means ready.
{prte} | while IFS= read -r line; do
    printf '%s\\n' "$line"
    [[ $line != *"DVM ready"* ]] || : >{ready}
done
exit "${{PIPESTATUS[0]}}"
"""
_FINISHED = "[ensemble: a rank has finished]"
_RUNNER = """\
# PRRTE 3.0's prun exits 0 whatever became of the ranks, so those that finish say so, and are counted.
# On TERM it would leave them running. So it gets a session of its own, and a signal that it forwards.
_ens_prun() {{
    local line prun finished=0 mark={mark}
    {{ exec 3< <(echo "$BASHPID"; exec setsid "$@" 2>&1 >&4 4>&-); }} 4>&1
    read -r prun <&3
    trap 'kill -USR2 "$prun"' HUP INT TERM
    while IFS= read -r line <&3 || [[ $line ]]; do
        if [[ $line == *"$mark" ]]; then
            finished=$((finished + 1))
            printf %s "${{line%"$mark"}}" >&2
        else
            printf '%s\\n' "$line" >&2
        fi
    done
    ((finished == {size}))
}}"""


class Prun(LaunchMethod):
    """Starts the DVM as the job's service, and calls prun for each task."""

    name = "prun"
    program = "prun"
    rank_variable = "PMIX_RANK"
    may_let_ranks_wait = True

    def call(self, request: LaunchRequest, site: Site) -> LauncherCall:
        layout = request.layout
        hosts = [f"{node}:{len(slots)}" for node, slots in layout.nodes()]
        lists = (",".join(hosts[i : i + _HOSTS_A_WORD]) for i in range(0, len(hosts), _HOSTS_A_WORD))
        argv = [
            *self.head(site),
            *site.own_options(
                ("--dvm-uri", f"file:{site.service}/{_URI}"),
                *(("--host", some) for some in lists),
                ("--map-by", "slot:oversubscribe"),
                ("--bind-to", "none"),
                ("-n", str(layout.size)),
            ),
            # No quote at either end of a word: prun would strip it.
            *(BASH, "-c", f'command "$@" && echo "{_FINISHED}" >&2', "rank", *request.rank_command),
        ]
        runner = _RUNNER.format(mark=quote(_FINISHED), size=layout.size)
        return LauncherCall(argv, before=[runner], runner="_ens_prun")

    def workers(self, site: Site, command: Sequence[str], nodes: Sequence[str]) -> LauncherCall | None:
        return one_rank_a_node(self, site, command, nodes)

    def service(self, site: Site, batch_system: str, directory: str) -> Service | None:
        script, ready = f"{directory}/dvm.sh", f"{directory}/dvm.ready"
        # The prte that was installed with the user's prun.
        folder, slash, _ = self.head(site)[0].rpartition("/")
        prte = (
            f"{folder}{slash}prte",
            "--hostfile",
            f"{HERE}/dvm.hosts",
            "--report-uri",
            f"{directory}/{_URI}",
        )
        files = {
            script: _START.format(prte=join(prte), ready=quote(ready)),
            f"{directory}/dvm.hosts": "".join(
                f"{name} slots={len(node.usable_cpus)}\n" for name, node in site.nodes.items()
            ),
        }
        enter = f"cd -- {quote(directory)} || exit"
        step = step_variables(site, site.nodes)
        return Service(LauncherCall((BASH, script), step, INHERITED_OPTIONS, files, before=[enter]), ready)

    def verdict(self, stderr: str) -> Verdict | None:
        return OpenMpi5().verdict(stderr)
