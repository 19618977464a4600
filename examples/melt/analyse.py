"""Prints a table of the energy files that are named on the command line."""

import sys
from pathlib import Path

rows = sorted([float(word) for word in Path(name).read_text().split()] for name in sys.argv[1:])
print("temperature  potential energy  total energy")
for temperature, potential, total in rows:
    print(f"{temperature:11.2f}  {potential:16.10f}  {total:12.10f}")
