"""What the pilot and a plan both need in order to start a task: the nodes, the launcher, and the task's launch."""
