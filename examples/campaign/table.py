"""Prints columns of a CSV file with their errors, in the order of X: table.py FILE X COLUMN..."""

import csv
import sys

file, x, *columns = sys.argv[1:]
with open(file, encoding="utf-8", newline="") as lines:
    rows = sorted(csv.DictReader(lines), key=lambda row: float(row[x]))

names = [x, *(name for column in columns for name in (column, f"{column}_error"))]
print("".join(f"{name:>16}" for name in names))
for row in rows:
    print("".join(f"{float(row[name]):16.4f}" for name in names))
