"""Command lines as launchers read them: no abbreviations, and the first other word starts the command."""

import argparse


def parser(program):
    parser = argparse.ArgumentParser(program, add_help=False, allow_abbrev=False)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    return parser


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
