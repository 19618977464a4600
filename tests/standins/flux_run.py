"""`flux run`. A job waits until its cores and GPUs are free, and outlives a client that is killed."""

import os
import sys
from itertools import groupby

from tests.standins import cluster, options, ranks
from tests.standins.flux import Instance

_UNSATISFIABLE = "job.exception type=alloc severity=0 unsatisfiable request"
_PER_TASK = {"--ntasks": "-n", "--cores-per-task": "-c", "--gpus-per-task": "-g"}
_PER_RESOURCE = ("--cores", "--tasks-per-node", "--gpus-per-node")


def main(argv):
    args = _parse(argv)
    shell = dict(option.partition("=")[::2] for option in args.setopt)
    affinity = [shell.get(f"{kind}-affinity", "on") for kind in ("cpu", "gpu")]
    if not set(affinity) <= {"on", "off", "per-task"}:
        sys.exit(f"flux-shell: FATAL: invalid affinity option: {affinity}")
    instance, hardware = Instance.connect(), cluster.Hardware()
    nodes = instance.nodes

    ranks.become_daemon(forwarded=(), outlive_client=True)
    record = instance.jobs / str(os.getpid())
    record.write_text(args.job_name or os.path.basename(args.command[0]))
    try:
        tasks = _allocate(args, instance, hardware)
        places = []
        for node, group in groupby(tasks, key=lambda task: task[0]):
            here = list(group)
            places += [_rank(nodes[node], task, here, affinity, hardware) for task in here]
        ranks.number(places, ("FLUX_TASK_RANK",), ("FLUX_TASK_LOCAL_ID",))
        env = os.environ | {"FLUX_JOB_SIZE": str(len(places)), "FLUX_JOB_ID": f"f{os.getpid()}"}
        # Flux looks only at the first rank that ends.
        ends_all = lambda statuses: "exit-on-error" in shell and statuses[0]  # noqa: E731
        return ranks.run(places, args.command, env, ends_all, instance.is_running)
    finally:
        record.unlink(missing_ok=True)


def _parse(argv):
    parser = options.parser("flux run")
    parser.add_argument("-N", "--nodes", type=options.positive)
    for long, short in _PER_TASK.items():
        parser.add_argument(short, long, type=options.positive)
    for long in _PER_RESOURCE:
        parser.add_argument(long, type=options.positive)
    parser.add_argument("-x", "--exclusive", action="store_true")
    parser.add_argument("--requires")
    parser.add_argument("--job-name")
    parser.add_argument("-o", "--setopt", action="append", default=[])
    args = parser.parse_args(argv)
    args.per_resource = bool(args.cores or args.tasks_per_node or args.gpus_per_node)
    if not args.command:
        parser.error("job command and arguments are missing")
    if args.per_resource and (args.ntasks or args.cores_per_task or args.gpus_per_task):
        parser.error("Per-resource options can't be used with per-task options")
    if (args.per_resource or args.exclusive) and not args.nodes:
        parser.error("these options need --nodes")
    if args.cores and args.cores % args.nodes:
        parser.error("--cores must be a multiple of --nodes")
    if args.nodes and args.ntasks and args.nodes > args.ntasks:
        parser.error("node count must not be greater than task count")
    return args


def _allowed(requires, nodes):
    kind, _, value = (requires or f"rank:0-{len(nodes) - 1}").partition(":")
    if kind == "rank":
        return [rank for rank in cluster.ids(value) if rank < len(nodes)]
    if kind == "host":
        return [rank for rank, node in enumerate(nodes) if node in value.split(",")]
    sys.exit(_UNSATISFIABLE)


def _allocate(args, instance, hardware):
    """For each task: its node, cores and GPUs. Flux does not know of reserved cores."""
    allowed = _allowed(args.requires, instance.nodes)
    total = args.ntasks or (args.nodes or 1) * (args.tasks_per_node or 1)
    most = -(-total // args.nodes) if args.nodes else None
    whole = args.exclusive or (args.per_resource and not args.cores)
    if whole:
        size, count, per_node = (len(hardware.all_cores), len(hardware.gpus)), args.nodes, 1
    elif args.per_resource:
        size, count, per_node = (args.cores // args.nodes, args.gpus_per_node or 0), args.nodes, 1
    else:
        size = (args.cores_per_task or 1, args.gpus_per_task or 0)
        count, per_node = (args.nodes * most if most else total), most

    def pick(take):
        if not instance.is_running():
            sys.exit("flux: the instance has ended")
        return cluster.fill(take, allowed, hardware.all_cores, hardware.gpus, size, count, per_node)

    pieces = cluster.Ledger(instance.directory / "ledger").hold(pick, _UNSATISFIABLE)
    if whole or args.per_resource:
        pieces = [[*piece] for piece in pieces for _ in range(most)]
    if not most:
        return pieces
    counts = [total // args.nodes + (node < total % args.nodes) for node in range(args.nodes)]
    return [piece for node, n in enumerate(counts) for piece in pieces[node * most : node * most + n]]


def _rank(node, task, neighbours, affinity, hardware):
    def part(field, mode):
        everything = sorted({number for other in neighbours for number in other[field]})
        if mode != "per-task":
            return everything
        share, local = (
            len(everything) // len(neighbours),
            next(i for i, t in enumerate(neighbours) if t is task),
        )
        return everything[local * share : (local + 1) * share]

    cpus = [] if affinity[0] == "off" else hardware.cpus(part(1, affinity[0]))
    env = {"STANDIN_CPUS": cluster.commas(cpus)}
    if affinity[1] != "off":
        env["CUDA_VISIBLE_DEVICES"] = cluster.commas(part(2, affinity[1])) or "-1"
    return ranks.Rank(node, env, cpus)
