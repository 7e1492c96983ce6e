#!/usr/bin/env bash
# sbatch examples/requeue.sbatch
#
# Two minutes before the time limit Slurm sends SIGUSR1 to the tasks. steps() saves and exits with 138,
# and the job puts itself back in the queue. Slurm requeues a preempted job by itself.
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# srun starts Python itself: torchrun would not pass the signal on, and exits with 1 whatever its workers did.
srun python examples/train.py "${1:-runs/spirals}${SLURM_ARRAY_TASK_ID:+-$SLURM_ARRAY_TASK_ID}"
status=$?

if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    # One task of an array has the array's own id, which alone would requeue all of them.
    if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
        scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
    else
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
