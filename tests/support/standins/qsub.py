"""PBS Professional's `qsub [-W ATTRIBUTES] FILE`, with ALCF's rules."""

import os
import re
import shlex
import sys
from itertools import takewhile
from pathlib import Path

from tests.support.standins import options
from tests.support.standins.spool import Spool

SERVER = "pbs01.cluster.test"
_RESOURCES = {
    "select": r"[1-9]\d*(:\w+=\w+)*",
    "walltime": r"((\d+:)?\d+:)?\d+",
    "min_walltime": r"((\d+:)?\d+:)?\d+",
    "max_walltime": r"((\d+:)?\d+:)?\d+",
    "place": r"(free|pack|scatter|vscatter)(:(excl|exclhost|shared))?",
    "filesystems": r"\w+(:\w+)*",
}
_ATTRIBUTES = {
    "tolerate_node_failures": "all|job_start|none",
    "umask": "[0-7]+",
    "depend": r"after(any|ok):\d[\w.]*(,after(any|ok):\d[\w.]*)*",
}


def refuse(status, words):
    print(words, file=sys.stderr)
    sys.exit(status)


def connect(argv, status):
    """`status` is the command's exit status in an outage."""
    try:
        return Spool.connect(argv, "")
    except SystemExit:
        refuse(status, f"Connection refused\n{argv[0]}: cannot connect to server pbs01 (errno=15010)")


def main(argv):
    spool = connect(["qsub", *argv], 162)
    if not (len(argv) == 1 or (len(argv) == 3 and argv[0] == "-W")):
        sys.exit("usage: qsub [-W attributes] script")
    script, site = Path(argv[-1]).read_text(), spool.site
    # The first command ends the directives.
    head = takewhile(lambda line: not line.strip() or line.lstrip().startswith("#"), script.splitlines())
    prefix = os.environ.get("PBS_DPREFIX", "#PBS") + " "
    args = _parse(
        [word for line in head if line.startswith(prefix) for word in shlex.split(line)[1:]] + argv[:-1]
    )
    # Of a header's lines for one resource, the first counts.
    wanted = _settings(args.l[::-1], _RESOURCES, "Unknown resource Resource_List.")
    attributes = _settings(args.W, _ATTRIBUTES, "Undefined attribute ")
    environment = _environment(args, spool)
    if not re.fullmatch(r"[\w+.-]{1,236}", args.N, re.ASCII):
        sys.exit("qsub: illegal -N value")
    if args.q not in site["queues"]:
        refuse(170, "qsub: Unknown queue")
    if args.A not in site["projects"]:
        sys.exit("qsub: Request rejected.  Reason: No active allocation found for the project")
    if missing := [name for name in site.get("required", ("walltime", "filesystems")) if name not in wanted]:
        sys.exit(f"qsub: Resource: {missing[0]} is required to be set.")
    if re.search(r"[:\s]", args.o):
        sys.exit("qsub: illegal -o value")
    if "max_walltime" in wanted and "min_walltime" not in wanted:
        sys.exit('qsub: Cannot have "max_walltime" without "min_walltime"')
    if spool.is_full():
        refuse(38, "qsub: would exceed queue generic's per-user limit of jobs in 'Q' state")

    after = [spool.find(number) for number in re.findall(r":(\d+)", attributes.get("depend", ""))]
    job = spool.new_job(script)
    if None in after or (not site["history"] and any(each.read()["state"] == "ended" for each in after)):
        # The server finds that out later, and aborts the job.
        env = {"PBS_JOBID": f"{job.number}.{SERVER}", "PBS_JOBNAME": args.N}
        job.update(state="ended", env=env, seconds=_seconds(wanted["walltime"]), leftovers=[])
        (job.directory / "runner.log").touch()
        print(env["PBS_JOBID"])
        return 0
    # The site's `gap` is the seconds that nodes are free for. A job with a range of times is cut to that.
    seconds = _seconds(wanted.get("max_walltime", wanted["walltime"]))
    if "min_walltime" in wanted:
        seconds = max(_seconds(wanted["min_walltime"]), min(seconds, site.get("gap", seconds)))
    # Without `scatter`, chunks share a node.
    chunks = int(wanted.get("select", "1").split(":")[0])
    nodes = spool.nodes(chunks) if "scatter" in wanted.get("place", "") else spool.nodes(1) * chunks
    hosts, name = [f"{node}.cluster.test" for node in nodes], f"{job.number}.{SERVER}"
    node_file, spooled = str(job.directory / name), [str(job.directory / end) for end in ("OU", "ER")]
    env = {"PBS_JOBID": name, "PBS_JOBNAME": args.N, "PBS_NODEFILE": node_file, "PBS_QUEUE": args.q}
    # As long as the real one, /var/tmp/pbs.ID, is at ALCF.
    (temporary := job.directory / f"pbs.{name}").mkdir()
    env["TMPDIR"] = str(temporary)
    if "shared" in wanted.get("place", "") and (gpus := re.search(r":ngpus=(\d+)", wanted["select"])):
        # As PBS's cgroup hook does.
        env["CUDA_VISIBLE_DEVICES"] = ",".join(f"GPU-{job.number}-{n}" for n in range(int(gpus[1])))
    outputs = [args.o or f"{args.N}.o{job.number}", *([] if args.j == "oe" else [f"{args.N}.e{job.number}"])]
    spool.enqueue(
        job,
        hosts=hosts,
        cwd=site["home"],
        env=environment | env,
        umask=int(attributes.get("umask", "77"), 8),
        seconds=seconds,
        after=[each.number for each in after if each.read()["state"] != "ended"],
        is_released_by_runs_only=True,
        stdout=(spooled[0], "a"),
        stderr=(spooled[args.j != "oe"], "a"),
        signals={"cancel": ("SIGTERM",), "expire": ("SIGTERM",)},
        reach="session",
        files={node_file: "".join(f"{host}\n" for host in hosts)},
        deliver=[(os.path.abspath(path), "w", spooled[i], "") for i, path in enumerate(outputs)],
    )
    spool.reply(name)
    return 0


def _seconds(text):
    return sum(int(n) * 60**i for i, n in enumerate(reversed(text.split(":"))))


def _parse(words):
    parser = options.parser("qsub")
    for name in "AqomMv":
        parser.add_argument(f"-{name}", default="")
    parser.add_argument("-N", default="STDIN")
    parser.add_argument("-l", action="append", default=[])
    parser.add_argument("-W", action="append", default=[])
    parser.add_argument("-r", choices=["y", "n"])
    parser.add_argument("-j", choices=["oe", "n"])
    parser.add_argument("-V", action="store_true")
    args, unknown = parser.parse_known_args(words)
    if unknown or args.command:
        sys.exit(f"qsub: directive error: {' '.join(unknown + args.command)}")
    return args


def _settings(lists, known, complaint):
    settings = dict(item.partition("=")[::2] for text in lists for item in re.split(r",(?=\w+=)", text))
    for name, value in settings.items():
        if name not in known:
            refuse(187, f"qsub: {complaint}{name}")
        if not re.fullmatch(known[name], value):
            sys.exit(f"qsub: Illegal attribute or resource value: {name}")
    return settings


def _environment(args, spool):
    """A login shell's, with what the last `-v` names. `-V` adds the submitter's, without line breaks or PATH."""
    given = {name: value.split("\n")[0] for name, value in os.environ.items()} if args.V else {}
    for name, has_value, value in (item.partition("=") for item in args.v.split(",") if item):
        if not has_value and name not in os.environ:
            sys.exit("qsub: cannot send environment with the job")
        given[name] = value if has_value else os.environ[name]
    return given | {
        "PATH": spool.site["path"],
        "HOME": spool.site["home"],
        "PBS_O_PATH": os.environ["PATH"],
        "PBS_O_WORKDIR": os.getcwd(),
        "PBS_ENVIRONMENT": "PBS_BATCH",
        "NCPUS": "64",
        "OMP_NUM_THREADS": "64",
        "STANDIN_SPOOL": str(spool.directory),
        "STANDIN_NODE": spool.site["hardware"],
    }
