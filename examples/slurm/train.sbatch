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

# HyperPod's auto-resume runs the step again on other nodes, and leaves Slurm's variables stale.
# So each node asks inside the step where to meet.
step='first=$(scontrol show hostnames "$(squeue --noheader --job "$SLURM_JOB_ID" --format %N)" | head -1)
exec trainlaunch torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node auto \
    --rdzv-backend c10d --rdzv-endpoint "$first:29400" --rdzv-id "$SLURM_JOB_ID" \
    --log-dir "logs/$SLURM_JOB_ID" "$@"'
srun --label $(srun --help | grep -q auto-resume && echo --auto-resume=1) bash -c "$step" step "$@"
code=$?

# A stopped job exits with 143. If its time is nearly up, it goes on in a new allocation. Slurm
# sends the signal above up to a minute early. The count ends a job that never gets anywhere.
if [ "$code" = 143 ] && [ -z "$was_ended" ] && [ "${SLURM_RESTART_COUNT:-0}" -lt 20 ] &&
    end=$(date +%s --date "$(squeue --noheader --job "$SLURM_JOB_ID" --format %e)" 2> /dev/null) &&
    [ $((end - $(date +%s))) -lt 240 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
