#!/bin/bash
# Starts melt/run/md. Run this, in a job with the same nodes, to start it again.
{
    ! compgen -e SHELLOPTS || set +vx
    set +aefkmtuCEHPT +o pipefail +o history
    shopt -u cdable_vars dotglob execfail extdebug failglob globstar lastpipe
    shopt -u nocaseglob nocasematch nullglob xpg_echo inherit_errexit
    export -n SHELLOPTS BASHOPTS
    unset CDPATH
} &>/dev/null
[[ ! -e /run/task.0/task.0.sync ]] || command -p rm -rf -- /run/task.0/task.0.sync
cd -- /run/task.0 || exit
unset SLURM_CPU_BIND SLURM_CPU_BIND_LIST SLURM_CPU_BIND_TYPE SLURM_CPUS_PER_GPU SLURM_CPUS_PER_TASK \
    SLURM_DISTRIBUTION SLURM_EXACT SLURM_EXCLUSIVE SLURM_EXPORT_ENV SLURM_GPU_BIND SLURM_GPUS \
    SLURM_GPUS_PER_NODE SLURM_GPUS_PER_SOCKET SLURM_GPUS_PER_TASK SLURM_GRES SLURM_HINT SLURM_HOSTFILE \
    SLURM_LABELIO SLURM_MEM_BIND SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU SLURM_MEM_PER_NODE SLURM_NPROCS \
    SLURM_NTASKS SLURM_NTASKS_PER_CORE SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_NODE \
    SLURM_NTASKS_PER_SOCKET SLURM_TRES_BIND SLURM_TRES_PER_TASK SRUN_CPUS_PER_TASK SRUN_EXPORT_ENV \
    SLURM_NNODES SLURM_JOB_NUM_NODES
export SLURM_HOSTFILE=/run/task.0/task.0.hosts
exec srun --overlap --mem=0 --cpu-bind=none --export=ALL --kill-on-bad-exit=1 --wait=0 --distribution=arbitrary --ntasks=4 --job-name=task.0 /bin/bash /run/task.0/task.0.rank.sh
