"""`flux batch [--dependency=URI] FILE`: the script becomes the first program of a new instance."""

import os
import re
import shlex
import sys
from pathlib import Path

from tests.support.standins import options
from tests.support.standins.flux import Instance
from tests.support.standins.spool import Spool

_HOOKED_F = "\N{LATIN SMALL LETTER F WITH HOOK}"
_DIGITS = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_SECONDS = {"s": 1, "": 60, "m": 60, "h": 3600, "d": 86400}
_SHELL_OPTIONS = r"exit-timeout=(none|\d+s?)|output\.mode=(append|truncate)"


def connect(argv):
    """The system instance's spool."""
    return Spool.connect(["flux", *argv], "flux: ERROR: Unable to connect to Flux: Connection refused")


def job_id(job):
    prefix = "f" if os.environ.get("FLUX_F58_FORCE_ASCII") else _HOOKED_F
    return prefix + "2Ab" + "".join(_DIGITS[job.number // 58**place % 58] for place in (2, 1, 0))


def find(spool, name):
    """With `FLUX_URI` set the question goes to that instance, which has not heard of the system's jobs."""
    if os.environ.get("FLUX_URI") and Instance.connect():
        return None
    return next(
        (job for job in spool.jobs() if name[0] in ("f", _HOOKED_F) and job_id(job)[1:] == name[1:]), None
    )


def own_job():
    """The job that the instance of `FLUX_URI` is; None for the system's, or one from `flux start`."""
    if not os.environ.get("FLUX_URI"):
        return None
    directory = Instance.connect().directory
    return Spool().find(directory.parent.name) if directory.name == "instance" else None


def main(argv):
    spool = connect(["batch", *argv])
    if os.environ.get("FLUX_URI") and Instance.connect():
        _refuse("the stand-in does not nest instances")
    given, argv = argv[:-1], argv[-1:]
    if not argv or not all(word.startswith("--dependency=") for word in given):
        _refuse("give one script")
    script, site = Path(argv[0]).read_text(encoding="utf-8"), spool.site
    if not script.startswith("#!"):
        _refuse(f"{argv[0]} does not appear to start with '#!'")
    args = _parse(_directives(script) + given)
    if not (limit := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", args.time_limit)):
        _refuse(f"invalid Flux standard duration: {args.time_limit}")
    if args.queue not in (None, *site["queues"]):
        _refuse(f"Invalid queue '{args.queue}' specified")
    attributes = dict(item.partition("=")[::2] for item in args.setattr)
    if attributes.get("bank") not in site["projects"]:
        _refuse("cannot find user/bank or user/default bank entry")
    if unknown := [option for option in args.setopt if not re.fullmatch(_SHELL_OPTIONS, option)]:
        _refuse(f"invalid shell option {unknown[0]}")
    after = [find(spool, uri.removeprefix("afterany:")) for uri in args.dependency]
    if None in after:
        _refuse(f"dependency: {args.dependency[after.index(None)]}: job not found")
    if spool.is_full():
        _refuse("user has max active jobs")

    job = spool.new_job(script)
    instance = Instance(job.directory / "instance")
    path = os.path.abspath(re.sub(r"\{\{(.*?)\}\}", lambda tag: job_id(job) * (tag[1] == "id"), args.output))
    output = (path, "a" if "output.mode=append" in args.setopt else "w")
    if args.nodes > site.get("size", 1152):  # The scheduler refuses it only after it has its id.
        job.update(state="ended", status=None, ending="unsatisfiable", leftovers=[])
        (job.directory / "runner.log").touch()
        print(job_id(job))
        return 0
    gpus = int(re.search(r"gpus=(\d+)|$", site["hardware"])[1] or 0)
    gpus = gpus if args.exclusive or not args.nslots else args.gpus_per_slot
    own = {"STANDIN_NODE": site["hardware"], "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))) or "-1"}
    spool.enqueue(
        job,
        name=args.job_name,
        user={
            key.removeprefix("user."): value for key, value in attributes.items() if key.startswith("user.")
        },
        after=[each.number for each in after],
        # Without --nslots, a job has whole nodes.
        part=None
        if args.exclusive or not args.nslots
        else {"core": args.cores_per_slot, "gpu": args.gpus_per_slot},
        added_brokers=args.add_brokers,
        hosts=spool.nodes(args.nodes),
        instance=str(instance.directory),
        cwd=os.getcwd(),
        env=dict(os.environ) | own | {"FLUX_URI": instance.uri},
        seconds=float(limit[1]) * _SECONDS[limit[2]],
        stdout=output,
        stderr=output,
        signals={"cancel": ("SIGTERM+SIGHUP",), "expire": ("SIGALRM+SIGHUP",)},
        kill_seconds=5,
        umask=0o022,
        reach="group",
        files={},
        deliver=[],
    )
    spool.reply(job_id(job))
    return 0


def _directives(script):
    words, sentinel, closed = [], None, False
    for number, line in enumerate(script.splitlines(), 1):
        if found := re.fullmatch(r"(\W*(?:flux|FLUX):)(.*)", line):
            if closed or found[1] != (sentinel := sentinel or found[1]):
                _refuse(f"line {number}: orphan '{found[1].strip()}' detected")
            words += shlex.split(found[2], comments=True)
        closed |= bool(sentinel and line.strip() and not line.startswith("#"))
    return words


def _parse(words):
    parser = options.parser("flux batch")
    parser.add_argument("-N", "--nodes", type=options.positive, required=True)
    parser.add_argument("-x", "--exclusive", action="store_true")
    parser.add_argument("-n", "--nslots", type=options.positive)
    parser.add_argument("-c", "--cores-per-slot", type=options.positive, default=1)
    parser.add_argument("-g", "--gpus-per-slot", type=int, default=0)
    parser.add_argument("-t", "--time-limit", default="0")
    parser.add_argument("-q", "--queue")
    parser.add_argument("--job-name")
    parser.add_argument("--add-brokers", type=int, default=0)
    parser.add_argument("--output", default="flux-{{id}}.out")
    for names in (
        ("-o", "--setopt"),
        ("-S", "--setattr"),
        ("--broker-opts",),
        ("--conf",),
        ("--dependency",),
    ):
        parser.add_argument(*names, action="append", default=[])
    args = parser.parse_args(words)
    if args.command:
        parser.error(f"unrecognized arguments: {args.command}")
    return args


def _refuse(why):
    sys.exit(f"flux-batch: ERROR: {why}")
