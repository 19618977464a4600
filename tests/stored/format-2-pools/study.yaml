name: stored
resource: {resource: generic.slurm, walltime: 10, mpi: pmix}
pools:
  sim: {queue: gpu, nodes: 2, min_nodes: 1, shrink: true}
  post: {queue: preempt, nodes: 1, max_jobs: 2}
max_node_hours: 5
tasks:
  - {name: "md-{{t}}", sweep: {t: [50, 2]}, command: "sleep {{t}}", gpus_per_rank: 4, pool: sim}
  - name: "fit-{{t}}"
    sweep: {t: [50, 2]}
    after: md-{{t}}
    command: test {{t}} = 50 -o -e seen || { touch seen; sleep 60; }
    pool: post
  - {name: quiet, command: echo last, after: fit-*, sandbox: false, pool: post}
