description: Any Slurm cluster, as Slurm itself describes it
batch:
  system: slurm
launch:
  method: srun
gpus:
  # Slurm's own list is right whether or not the site hides other jobs' devices.
  numbering: launcher
