"""LSF's `bsub`. At a site with launch nodes a job counts in nodes; elsewhere, in slots."""

import os
import re
import shlex
import sys
import time
from pathlib import Path

from tests.support.standins import options
from tests.support.standins.spool import Spool

UNREACHABLE = "LSF is down. Please wait ..."
_ALLOC_FLAGS = {"smt1", "smt2", "smt4", "gpumps", "gpudefault", "nvme", "maximizegpfs"}
# LSF puts this after the job's own output.
_REPORT = "\nSender: LSF System\n" + "Resource usage summary:\n" * 12


def main(argv):
    spool = Spool.connect(["bsub", *argv], UNREACHABLE)
    site = spool.site
    given, argv = (argv[:2], argv[2:]) if argv[:1] == ["-w"] else ([], argv)
    if site["submit_by"] == "argument" and len(argv) == 1:
        script = Path(argv[0]).read_text()
    elif site["submit_by"] == "stdin" and not argv:
        script = sys.stdin.read()
    else:
        _refuse(f"This site takes the script by {site['submit_by']}")
    # Directives count wherever they stand.
    args = _parse(
        [word for line in re.findall(r"^#BSUB\s(.*)", script, re.M) for word in shlex.split(line)] + given
    )
    flags = args.alloc_flags.lower().split()
    _check(args, flags, site)
    if not re.fullmatch(r"(\(?(ended|done)\(\d+\)\)?( && |$))*", args.w):
        _refuse(f"{args.w}: Dependency condition syntax error")
    if unknown := [number for number in re.findall(r"\d+", args.w) if not spool.find(number)]:
        _refuse(f"{unknown[0]}: No matching job found")
    while spool.is_full():
        if os.environ.get("LSB_NTRIES") == "1":
            _refuse("User <user1>: Pending job threshold reached")
        print("User <user1>: Pending job threshold reached. Retrying in 60 seconds...", file=sys.stderr)
        time.sleep(60)

    job, queue = spool.new_job(script), args.q or site["queues"][0]
    nodes = spool.nodes(args.nnodes or (args.n if "span[ptile=1]" in args.R else 1))
    slots = site["slots"] if args.nnodes else args.n // len(nodes)
    lines = ["lsf7"] * site["launch_node"] + [node for node in nodes for _ in range(slots)]
    host_file, spooled = (
        str(job.directory / "hostfile"),
        [str(job.directory / name) for name in ("out", "err")],
    )
    env = {"LSB_JOBID": str(job.number), "LSB_JOBINDEX": "0", "LSB_JOBNAME": args.J, "LSB_QUEUE": queue}
    env |= {"LSB_DJOB_HOSTFILE": host_file, "LS_SUBCWD": os.getcwd(), "STANDIN_NODE": site["hardware"]}
    env["STANDIN_SMT"] = next((flag[3:] for flag in flags if flag.startswith("smt")), "4")
    outputs = (
        (args.o, "a", 0, _REPORT),
        (args.oo, "w", 0, _REPORT),
        (args.e, "a", 1, ""),
        (args.eo, "w", 1, ""),
    )
    hours, _, minutes = (args.W or "0").rpartition(":")
    spool.enqueue(
        job,
        hosts=list(dict.fromkeys(lines)),
        after=re.findall(r"\d+", args.w),
        description=args.Jd,
        cwd=os.getcwd(),
        env=dict(os.environ) | env,
        seconds=3600 * int(hours or 0) + 60 * int(minutes),
        stdout=(spooled[0], "a"),
        stderr=(spooled[bool(args.e or args.eo)], "a"),
        signals={"cancel": ("SIGINT", "SIGTERM"), "expire": ("SIGUSR2", "SIGINT", "SIGTERM")},
        reach="all",
        files={host_file: "".join(f"{line}\n" for line in lines)},
        deliver=[
            (os.path.abspath(path.replace("%J", str(job.number))), mode, spooled[stream], more)
            for path, mode, stream, more in outputs
            if path
        ],
    )
    if "BSUB_QUIET" not in os.environ:
        spool.reply(f"Job <{job.number}> is submitted to {'queue' if args.q else 'default queue'} <{queue}>.")
    return 0


def _parse(words):
    parser = options.parser("bsub")
    for name in ("J", "P", "G", "q", "W", "o", "oo", "e", "eo", "alloc_flags", "U", "Jd", "w", "gpu"):
        parser.add_argument(f"-{name}", default="")
    parser.add_argument("-nnodes", type=options.positive)
    parser.add_argument("-n", type=options.positive, default=1)
    parser.add_argument("-R", action="append", default=[])
    for name in ("r", "rn", "x", "B", "N"):
        parser.add_argument(f"-{name}", action="store_true")
    args, unknown = parser.parse_known_args(words)
    if unknown or args.command:
        _refuse(f"bsub: illegal option -- {(unknown or args.command)[0]}")
    return args


def _check(args, flags, site):
    if not re.fullmatch(r"(\d+:)?\d+" + ("" if site["launch_node"] else "|"), args.W):
        _refuse(f"{args.W}: Bad RUNLIMIT specification")
    if args.q and args.q not in site["queues"]:
        _refuse(f"{args.q}: No such queue")
    if site["project"] and getattr(args, site["project"]) not in site["projects"]:
        _refuse(f"ERROR: -{site['project']} must name one of your projects. Request aborted by esub")
    if bool(args.nnodes) != site["launch_node"]:
        _refuse("-nnodes is required on CSM systems, and unknown on others")
    requirement = r"( ?(span\[(ptile|hosts)=1\]|rusage\[mem=\d+MB/host\]))+"
    if not all(re.fullmatch(requirement, text) for text in args.R) or not re.fullmatch(
        r"(num=\d+)?", args.gpu
    ):
        _refuse("Bad resource requirement syntax")
    if not set(flags) <= _ALLOC_FLAGS:
        _refuse(f"Invalid alloc_flags: {args.alloc_flags}")
    if re.search(r"\s", args.o + args.oo + args.e + args.eo):
        _refuse("Bad output file name")


def _refuse(why):
    print(f"{why}. Job not submitted.", file=sys.stderr)
    sys.exit(255)
