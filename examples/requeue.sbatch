#!/usr/bin/env bash
# sbatch examples/requeue.sbatch [RUN [COMMAND...]]
# sbatch examples/requeue.sbatch runs/gpt torchrun --nproc-per-node 8 train.py
#
# The command gets RUN as its last argument. Two minutes before the time limit Slurm sends it SIGTERM, which torchrun
# passes on. The job saves and stops, and this script puts it back in the queue. Slurm requeues a preempted job by itself.
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

run="${1:-runs/spirals}${SLURM_ARRAY_TASK_ID:+-$SLURM_ARRAY_TASK_ID}"
[ $# -gt 1 ] && shift || set -- python examples/train.py
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110  # by default torchrun kills its workers 30 s after the signal

# Prints the run's state, since when it has had it, and its newest good step. Before the first job it prints nothing.
ask() {
    python -m ckptkit status "$run" --json | python -c '
import json, sys
for run in json.load(sys.stdin).get("runs", [])[:1]:
    print(run["state"], run["since"], run["step"])'
}

read -r _ since_before step_before < <(ask 2>/dev/null)
srun "$@" "$run"
status=$?
read -r state since step < <(ask)

# torchrun exits with 1 after a preemption and after a crash, so ask the run. A record that has not changed is an
# earlier job's, and a job that has saved nothing new would do no better the next time.
if [ "$state" = preempted ] && [ "$since" != "$since_before" ] && [ "$step" != "${step_before:-None}" ]; then
    # One task of an array has the array's own id, which alone would requeue all of them.
    if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
        scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
    else
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
