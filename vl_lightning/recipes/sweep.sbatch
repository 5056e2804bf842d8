#!/bin/bash
# A SLURM job array: one run on one GPU for each line of a file.
# sbatch --array=1-3 sweep.sbatch sweep.txt --config my-run.yaml --trainer.default_root_dir runs/sweep
# A line holds a run's own flags, such as: --model.optimizer.lr 3e-4 --model.lora.r 32
# Task N takes the Nth line that is neither empty nor a comment, and trains in runs/sweep/task-N.
# Rank the runs with: vl-lightning report runs/sweep/task-*
#SBATCH --job-name=vl-lightning-sweep
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Five minutes before the limit, the run finishes its step, saves, and puts its task back in the queue.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

file=${1:?Give the file that has a line of flags for each run.}
mapfile -t lines < <(tr -d '\r' <"$file" | grep -Ev '^\s*(#|$)')
task=${SLURM_ARRAY_TASK_ID:-0}
if ((task < 1 || task > ${#lines[@]})); then
    echo "error: $file has ${#lines[@]} run(s). Submit it with --array=1-${#lines[@]}." >&2
    exit 1
fi
words=$(xargs printf '%s\n' <<<"${lines[task - 1]}") # it takes quotes as a shell does, and runs nothing
mapfile -t flags <<<"$words"

# Some SLURM releases do not hand --cpus-per-task on to srun.
exec srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" vl-lightning fit "${@:2}" "${flags[@]}"
