"""Prints the mean and the standard error of columns of a CSV file, as JSON: mean.py FILE COLUMN..."""

import csv
import json
import sys
from math import sqrt
from statistics import mean, stdev

file, *columns = sys.argv[1:]
with open(file, encoding="utf-8", newline="") as lines:
    runs = list(csv.DictReader(lines))

found = {}
for column in columns:
    values = [float(run[column]) for run in runs]
    found[column] = mean(values)
    found[f"{column}_error"] = stdev(values) / sqrt(len(values))
print(json.dumps(found))
