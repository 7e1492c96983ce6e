#!/usr/bin/env bash
# sbatch examples/requeue.sbatch
#
# Two minutes before the time limit Slurm sends SIGUSR1 to the tasks. steps() saves and exits with 138,
# and the job puts itself back in the queue. Slurm requeues a preempted job by itself.
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# srun starts Python itself: torchrun would not pass the signal on.
srun python examples/train.py "${1:-runs/spirals}"
status=$?

if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
