description: TACC Stampede3's SKX nodes, 2 Xeon (Skylake) per node
node:
  sockets: 2
  cores_per_socket: 24
  cpu_numbering: alternating
  memory_mb: 192000
  scratch_mb: 90000
smt: 1
smt_levels: [1]
batch:
  system: slurm
  # The site requires a number of tasks. Each call of ibrun is given its own.
  options: [--ntasks-per-node=1]
  replace_options: {--gres: null}
  queue: skx
  queues:
    skx: {max_nodes: 256, max_minutes: 2880, max_submitted: 60, max_running: 40}
    skx-dev: {max_nodes: 16, max_minutes: 120, max_submitted: 4, max_running: 2}
  shared_queues: []
  # The nodes of icx, spr, h100 and pvc are of other kinds.
  other_queues: ask
  submit_from_jobs: false
launch:
  method: ibrun
  replace_options: {--gres: null}
  max_concurrent: 100
scratch: $SCRATCH
unconfirmed:
  node.memory_mb: the nominal size, of which the system takes a part
  launch.method: that srun may start the workers, and that today's ibrun works as its published version 1.8
  launch.max_concurrent: the site states no limit; this is Frontier's
