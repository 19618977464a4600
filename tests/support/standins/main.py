#!/usr/bin/env python3
"""Every program in `bin/` is a link to this file, which calls `main(argv)` in the module of that name."""

import sys
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[3])
    sys.exit(import_module(f"tests.support.standins.{Path(sys.argv[0]).name}").main(sys.argv[1:]))
