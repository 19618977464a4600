"""`flux run`: submits a job, and shows its events and output. The job outlives a client that is killed."""

import base64
import json
import os
import sys
from contextlib import suppress
from signal import strsignal

from tests.support.standins import options, ranks
from tests.support.standins.flux import Instance
from tests.support.standins.flux_shell import Job


def parser():
    parser = options.parser("flux run")
    parser.add_argument("-N", "--nodes", type=options.positive)
    parser.add_argument("-n", "--ntasks", type=options.positive)
    parser.add_argument("-l", "--label-io", action="store_true")
    parser.add_argument("--flags", action="append", choices=["novalidate", "debug"])
    for name in ("--requires", "--job-name", "--taskmap"):
        parser.add_argument(name)
    for names in (("-o", "--setopt"), ("-S", "--setattr"), ("--env",)):
        parser.add_argument(*names, action="append", default=[])
    return parser


def jobspec(args):
    """Takes the environment and the directory from this process, as Flux does."""
    if not args.command:
        raise ValueError("job command and arguments are missing")
    if args.nodes and args.ntasks and args.nodes > args.ntasks:
        raise ValueError("node count must not be greater than task count")
    attributes = {key.removeprefix("system."): value for key, value in map(_key_and_value, args.setattr)}
    return {
        "command": args.command,
        "name": args.job_name or os.path.basename(args.command[0]),
        "nodes": args.nodes,
        "tasks": args.ntasks or args.nodes or 1,
        "requires": args.requires,
        "taskmap": args.taskmap,
        "R": attributes.get("alloc-bypass.R"),
        "options": dict(map(_key_and_value, args.setopt)),
        "cwd": os.getcwd(),
        "environment": dict(os.environ) | dict(each.split("=", 1) for each in args.env),
    }


def main(argv):
    args = parser().parse_args(argv)
    try:
        spec = jobspec(args)
    except ValueError as error:
        sys.exit(f"flux-run: ERROR: {error}")
    spec["options"]["input.stdin"] = {"path": os.devnull}  # It passes on the end of its own input.
    instance, status = Instance.connect(), 1
    ranks.become_daemon(forwarded=(), outlive_client=True)
    for name, context in Job(instance, spec).events():
        if name == "data":
            data = context["data"].encode()
            data = base64.b64decode(data) if "encoding" in context else data
            label = f"{context['rank']}: ".encode() * args.label_io
            with suppress(OSError):
                os.write(1 if context["stream"] == "stdout" else 2, label + data)
        elif name == "exception":
            what = f"type={context['type']} severity={context['severity']} {context['note']}"
            print(f"0.100s: job.exception f{os.getpid()} {what}", file=sys.stderr)
        elif name == "finish" and (status := os.WEXITSTATUS(context["status"])):
            how = strsignal(status - 128) if 128 < status < 160 else f"exited with exit code {status}"
            print(f"flux-job: task(s) {how}", file=sys.stderr)
    return status


def _key_and_value(text):
    key, equals, value = text.partition("=")
    with suppress(ValueError):
        return key, json.loads(value) if equals else 1
    return key, value
