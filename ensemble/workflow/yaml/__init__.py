"""What turns a YAML file into many tasks: sweeps, defaults, placeholders and their quoting."""
