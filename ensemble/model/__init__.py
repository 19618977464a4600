"""Defines the data that all parts share: tasks, their shapes, attempts, causes and jobs. It does no I/O."""
