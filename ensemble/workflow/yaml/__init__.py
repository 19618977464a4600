"""Turns a YAML file into many tasks, by sweeps, defaults, placeholders and their quoting."""
