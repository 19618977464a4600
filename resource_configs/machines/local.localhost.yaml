description: This computer, within the CPUs and GPUs that are open to the calling process
batch:
  system: local
launch:
  method: mpirun
share_cores: true
