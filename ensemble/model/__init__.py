"""The nouns that all parts share: tasks, their shapes, attempts, causes and jobs. It has no behaviour and no I/O."""
