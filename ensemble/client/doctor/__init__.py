"""`ensemble doctor`: whether a machine can run ensembles, and a first file for one that has none."""
