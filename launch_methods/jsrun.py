"""Starts ranks with IBM's jsrun, with an explicit resource file or with flags alone."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from launch_methods import sets
from launch_methods.base import LauncherCall, LaunchMethod, LaunchRequest, RankGrant, Site
from launch_methods.layout import Layout, NodeRun, Slot
from resource_configs.idlist import format_ids
from resource_configs.topology import Topology

# With TMPDIR set, jsrun does not find its server.
BREAKS_JSRUN = ("TMPDIR",)


class _Jsrun(LaunchMethod):
    """Holds what both forms of jsrun share.

    They start no workers: JSM queues a step until its cores are free, so workers would hold up tasks.
    """

    program = "jsrun"
    rank_variable = "JSM_NAMESPACE_RANK"
    may_let_ranks_wait = True


class Jsrun(_Jsrun):
    """Places each rank exactly, by an explicit resource file (ERF)."""

    name = "jsrun"

    def call(self, request: LaunchRequest, site: Site) -> LauncherCall:
        erf = request.file("erf")
        # `physical` would spare the translation, but it has crashed JSM on Lassen.
        text = "".join(f"{line}\n" for line in ("cpu_index_using: logical", *_lines(request, site)))
        argv = [*self.head(site), *site.own_options(("--erf_input", erf)), *request.rank_command]
        return LauncherCall(argv, unset=BREAKS_JSRUN, files={erf: text})

    def grants(self, request: LaunchRequest, site: Site, run: NodeRun) -> Sequence[RankGrant]:
        node = site.nodes[run.nodes[0]]
        return [sets.grant(slots, node) for slots in _sets(request, run, node) for _ in slots]


def _sets(request: LaunchRequest, run: NodeRun, node: Topology) -> list[Sequence[Slot]]:
    """Groups a node's slots into the lines of the resource file.

    A rank sees only the GPUs of its own line, and no two lines may overlap.
    """
    if request.recipe.gpu_visibility == "node":
        return [run.slots]
    return list(sets.separate(run.slots, node))


def _lines(request: LaunchRequest, site: Site) -> Iterator[str]:
    rank = 0
    for run in request.layout.runs:
        for node, names in groupby(run.nodes, key=site.nodes.__getitem__):
            logical = {cpu: index for index, cpu in enumerate(sorted(node.usable_cpus))}
            pattern = [(len(slots), _resources(slots, logical)) for slots in _sets(request, run, node)]
            for name in names:
                host = site.positions[name] + 1  # Host 0 is the launch node.
                for count, resources in pattern:
                    ranks = ",".join(map(str, range(rank, rank + count)))
                    yield f"rank: {ranks} : {{ host: {host}; {resources} }}"
                    rank += count


def _resources(slots: Sequence[Slot], logical: dict[int, int]) -> str:
    cpus = ",".join(f"{{{format_ids(logical[cpu] for cpu in slot.cpus)}}}" for slot in slots)
    gpus = ",".join(map(str, sorted({gpu for slot in slots for gpu in slot.gpus})))
    return f"cpu: {cpus}; gpu: {{{gpus}}}" if gpus else f"cpu: {cpus}"


class JsrunFlags(_Jsrun):
    """Asks jsrun for equal resource sets by flags, and leaves the choice of nodes and cores to it."""

    name = "jsrun_flags"
    picks_cores = True
    local_rank_variable = "JSM_NAMESPACE_LOCAL_RANK"
    gpu_ids_variable = "JSM_GPU_ASSIGNMENTS"

    def call(self, request: LaunchRequest, site: Site) -> LauncherCall:
        layout = request.layout
        size = self._size(request, site)
        counts = {len(run.slots) for run in layout.runs}
        own = site.own_options(
            ("-n", str(layout.size // size.ranks)),
            *([("-r", str(counts.pop() // size.ranks))] if len(counts) == 1 else ()),
            *(("-a", str(size.ranks)), ("-c", str(size.cores)), ("-g", str(size.gpus))),
            # Each rank gets its whole set, and the wrapper divides it. The default is one core a rank.
            *(("-b", "rs"), ("-d", "packed")),
        )
        argv = [*self.head(site), *own, *request.rank_command]
        return LauncherCall(argv, unset=BREAKS_JSRUN)

    def grants(self, request: LaunchRequest, site: Site, run: NodeRun) -> Sequence[RankGrant]:
        return sets.grants(run, site, self._size(request, site).ranks)

    def refusal(self, layout: Layout, site: Site) -> str | None:
        if sets.smallest_even(layout, site):
            return None
        return (
            "jsrun's flags describe only equal resource sets, and these ranks do not divide into such sets. "
            "Give all ranks the same cores and GPUs, or all nodes the same ranks, or use launch_method jsrun."
        )

    def _size(self, request: LaunchRequest, site: Site) -> sets.Size:
        whole = sets.per_node(request.layout, site) if request.recipe.gpu_visibility == "node" else None
        if size := whole or sets.smallest_even(request.layout, site):
            return size
        raise ValueError(self.refusal(request.layout, site))
