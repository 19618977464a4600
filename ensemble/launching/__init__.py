"""Provides what the pilot and a plan both need to start a task: the nodes, the launcher, and the task's launch."""
