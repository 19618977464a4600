"""Prints a plot of one column of a CSV file over another as SVG: plot.py FILE X Y

A column Y_error gives error bars. Rows without a Y, such as those of failed tasks, are left out.
"""

import csv
import sys

LEFT, RIGHT, TOP, BOTTOM = 80, 520, 20, 320


def scale(values, start, end):
    """Returns a function from values to pixels, which leaves a margin at both ends."""
    low, high = min(values), max(values)
    margin = (high - low) / 10 or 1
    return lambda value: round(start + (end - start) * (value - low + margin) / (high - low + 2 * margin), 1)


def label(x, y, text, anchor="middle"):
    print(f'<text x="{x}" y="{y}" dy="0.35em" text-anchor="{anchor}">{text}</text>')


file, x_name, y_name = sys.argv[1:]
with open(file, encoding="utf-8", newline="") as lines:
    names = (x_name, y_name, f"{y_name}_error")
    rows = [row for row in csv.DictReader(lines) if row[x_name] and row[y_name]]
    points = sorted([float(row.get(name) or 0) for name in names] for row in rows)
ends = [y + side * error for _, y, error in points for side in (-1, 1)]
across, up = scale([x for x, _, _ in points], LEFT, RIGHT), scale(ends, BOTTOM, TOP)

print(
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 540 380" font-family="sans-serif" font-size="13">'
)
print('<rect width="540" height="380" fill="white"/>')
print(f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" fill="none" stroke="black"/>')
label((LEFT + RIGHT) / 2, BOTTOM + 42, x_name)
label(LEFT - 8, TOP, y_name, "end")
for tick in (min(ends) + (max(ends) - min(ends)) * step / 4 for step in range(5)):
    print(f'<path d="M{LEFT} {up(tick)}H{RIGHT}" stroke="gainsboro"/>')
    label(LEFT - 8, up(tick), f"{tick:.3g}", "end")
line = " ".join(f"{across(x)},{up(y)}" for x, y, _ in points)
print(f'<polyline points="{line}" fill="none" stroke="steelblue"/>')
for x, y, error in points:
    print(f'<path d="M{across(x)} {up(y - error)}V{up(y + error)}" stroke="black"/>')
    print(f'<circle cx="{across(x)}" cy="{up(y)}" r="3" fill="steelblue"/>')
    label(across(x), BOTTOM + 16, f"{x:g}")
print("</svg>")
