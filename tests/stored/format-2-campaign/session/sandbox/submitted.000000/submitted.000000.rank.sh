#!/bin/bash
# submitted/submit-1/extra needs no shell, and was started just as by this. Run it to start the task again.
export ENSEMBLE_DEADLINE=''
export ENSEMBLE_DEADLINE_FILE=/tmp/campaign-study/sessions/stored-20261230-070552/jobs/3/deadline
export RP_SESSION_ID=stored-20261230-070552
export RP_PILOT_ID=pilot.0000
export RP_RESOURCE=local.localhost
export ENSEMBLE_SESSION=/tmp/campaign-study/sessions/stored-20261230-070552
export RP_SESSION_SANDBOX=/tmp/campaign-study/sessions/stored-20261230-070552
export RP_RESOURCE_SANDBOX=/tmp/campaign-study/sessions
export ENSEMBLE_SHARED=/tmp/campaign-study/sessions/stored-20261230-070552/sandbox
export RP_PILOT_SANDBOX=/tmp/campaign-study/sessions/stored-20261230-070552/sandbox
export RP_PILOT_STAGING=/tmp/campaign-study/sessions/stored-20261230-070552/sandbox
export ENSEMBLE_NODE=vm
export ENSEMBLE_RANK=0
export RP_RANK=0
export ENSEMBLE_LOCAL_RANK=0
export ENSEMBLE_RANKS=1
export RP_RANKS=1
export NODE_LFS_PATH=/tmp
export RP_TMP=/tmp
export ENSEMBLE_TASK=submitted/submit-1/extra
export ENSEMBLE_ATTEMPT=1
export RP_TASK_ID=submitted.000000
export RP_UNIT_ID=submitted.000000
export RP_TASK_NAME=submitted.000000,extra,submission.0001.stage,submit-1,submission.0001,submitted
export RP_UNIT_NAME=submitted.000000,extra,submission.0001.stage,submit-1,submission.0001,submitted
export ENSEMBLE_SANDBOX=/tmp/campaign-study/sessions/stored-20261230-070552/sandbox/submitted.000000
export RP_TASK_SANDBOX=/tmp/campaign-study/sessions/stored-20261230-070552/sandbox/submitted.000000
export PWD=/tmp/campaign-study
export ENSEMBLE_CPUS=0
export ENSEMBLE_GPUS=''
export OMP_NUM_THREADS=1
export CUDA_VISIBLE_DEVICES=''
export CUDA_DEVICE_ORDER=PCI_BUS_ID
export RP_CORES_PER_RANK=1
export RP_GPUS_PER_RANK=0
export ENSEMBLE_AFTER=/tmp/campaign-study/sessions/stored-20261230-070552/after/fa1e5123a2773395b611.csv
cd -- /tmp/campaign-study || exit
taskset -cp 0 $$ >/dev/null
true
