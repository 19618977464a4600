#!/bin/bash
# pipeline.0000/stage.0000/case-4 needs no shell, and was started just as by this. Run it to start the task again.
[[ $PWD == /tmp/sweep-study/sessions/stored-20261231-054907/sandbox/task.000004 ]] || cd -- /tmp/sweep-study/sessions/stored-20261231-054907/sandbox/task.000004 || exit
export ENSEMBLE_DEADLINE=''
export ENSEMBLE_DEADLINE_FILE=/tmp/sweep-study/sessions/stored-20261231-054907/jobs/1/deadline
export RP_SESSION_ID=stored-20261231-054907
export RP_PILOT_ID=pilot.0000
export RP_RESOURCE=local.localhost
export ENSEMBLE_SESSION=/tmp/sweep-study/sessions/stored-20261231-054907
export RP_SESSION_SANDBOX=/tmp/sweep-study/sessions/stored-20261231-054907
export RP_RESOURCE_SANDBOX=/tmp/sweep-study/sessions
export ENSEMBLE_SHARED=/tmp/sweep-study/sessions/stored-20261231-054907/sandbox
export RP_PILOT_SANDBOX=/tmp/sweep-study/sessions/stored-20261231-054907/sandbox
export RP_PILOT_STAGING=/tmp/sweep-study/sessions/stored-20261231-054907/sandbox
export ENSEMBLE_NODE=vm
export ENSEMBLE_RANK=0
export RP_RANK=0
export ENSEMBLE_LOCAL_RANK=0
export ENSEMBLE_RANKS=1
export RP_RANKS=1
export NODE_LFS_PATH=/tmp
export RP_TMP=/tmp
export ENSEMBLE_TASK=pipeline.0000/stage.0000/case-4
export ENSEMBLE_ATTEMPT=1
export RP_TASK_ID=task.000004
export RP_UNIT_ID=task.000004
export RP_TASK_NAME=task.000004,case-4,stage.0000,None,pipeline.0000,None
export RP_UNIT_NAME=task.000004,case-4,stage.0000,None,pipeline.0000,None
export ENSEMBLE_SANDBOX=/tmp/sweep-study/sessions/stored-20261231-054907/sandbox/task.000004
export RP_TASK_SANDBOX=/tmp/sweep-study/sessions/stored-20261231-054907/sandbox/task.000004
export PWD=/tmp/sweep-study/sessions/stored-20261231-054907/sandbox/task.000004
export ENSEMBLE_CPUS=1
export ENSEMBLE_GPUS=''
export OMP_NUM_THREADS=1
export CUDA_VISIBLE_DEVICES=''
export CUDA_DEVICE_ORDER=PCI_BUS_ID
export RP_CORES_PER_RANK=1
export RP_GPUS_PER_RANK=0
export ENSEMBLE_AFTER=/tmp/sweep-study/sessions/stored-20261231-054907/after/e7c2b75405e5c425cc5a.csv
taskset -cp 1 $$ >/dev/null
echo E=40 >log
