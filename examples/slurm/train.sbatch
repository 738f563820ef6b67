#!/bin/bash
# Usage: sbatch [SBATCH OPTIONS] train.sbatch [TORCHRUN OPTIONS] SCRIPT [ARGS]
# The script should save on SIGTERM, and load its latest checkpoint when it starts.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# Slurm itself requeues the job after a preemption, and the log goes on in the same file.
#SBATCH --requeue
#SBATCH --open-mode=append
# At the time limit, ranks have only KillWait (30 s by default) to save. This stops them earlier.
#SBATCH --signal=TERM@150

# scancel and a preemption signal this shell too. It must live until the ranks have saved.
trap 'was_ended=true' TERM

# The id of an array's last task also stands for the whole array.
export this_job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

# HyperPod's auto-resume runs the step again on other nodes, and leaves Slurm's variables stale.
# So each node asks inside the step where to meet.
step='first=$(scontrol show hostnames "$(squeue --noheader --job "$this_job" --format %N)" | head -1)
exec trainlaunch torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node auto \
    --rdzv-backend c10d --rdzv-endpoint "$first:29400" --rdzv-id "$SLURM_JOB_ID" \
    --log-dir "logs/$SLURM_JOB_ID" "$@"'
srun --label $(srun --help | grep -q auto-resume && echo --auto-resume=1) bash -c "$step" step "$@"
code=$?

# A stopped job exits with 143, or with 137 if it was too slow to save. If its time is nearly up, it
# goes on in a new allocation. Slurm sends the signal above up to a minute early. The count ends a
# job that never gets anywhere.
if [[ $code =~ ^(143|137)$ ]] && [ -z "$was_ended" ] && [ "${SLURM_RESTART_COUNT:-0}" -lt 20 ] &&
    end=$(date +%s --date "$(squeue --noheader --job "$this_job" --format %e)" 2> /dev/null) &&
    [ $((end - $(date +%s))) -lt 240 ]; then
    scontrol requeue "$this_job"
fi
exit "$code"
