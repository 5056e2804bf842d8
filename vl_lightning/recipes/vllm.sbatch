#!/bin/bash
# GRPO on two SLURM nodes, one of which serves the samples with vLLM.
# VLLM=/path/to/vllm-env/bin/vllm sbatch vllm.sbatch Qwen/Qwen3-VL-32B-Instruct --config my-grpo.yaml
# The first argument is the run's base model, and the others go to `vl-lightning fit`. With more nodes, more train.
# Submit it with the environment active that has vl-lightning. VLLM_FLAGS adds flags, such as --max-lora-rank 128.
#SBATCH --job-name=vl-lightning
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# SIGUSR1 would reach the server too. So this script takes it, and passes it on to the training alone.
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

model=${1:?Give the base model as the first argument.}
shift
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
training_nodes=$((${#nodes[@]} - 1))
((training_nodes)) || { echo "This job needs at least two nodes." >&2; exit 1; }
host=${nodes[-1]}
port=$((20000 + SLURM_JOB_ID % 10000))
url=http://$host:$port
read -ra flags <<< "${VLLM_FLAGS:-}"
# Without a key, anyone on the cluster could load adapters into the server.
VLLM_API_KEY=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
export VLLM_API_KEY

VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 VLLM_NO_USAGE_STATS=1 \
    srun --nodelist="$host" --nodes=1 --ntasks=1 --ntasks-per-node=1 \
    --cpus-per-task=$((SLURM_CPUS_PER_TASK * SLURM_NTASKS_PER_NODE)) \
    "${VLLM:-vllm}" serve "$model" --host "$host" --port "$port" --tensor-parallel-size "$SLURM_NTASKS_PER_NODE" \
    --enable-lora --max-lora-rank 64 --enable-scale-out --trust-request-mm-kwargs \
    --logprobs-mode processed_logprobs "${flags[@]}" &
server=$!
trap 'kill "$server" 2> /dev/null || true' EXIT

deadline=$((SECONDS + 3600))
until curl --silent --fail --max-time 10 --noproxy '*' "$url/health" > /dev/null; do
    if ! kill -0 "$server" 2> /dev/null || ((SECONDS > deadline)); then
        echo "vLLM did not start. Its messages are above." >&2
        exit 1
    fi
    sleep 5
done

trap 'kill -USR1 "$!"' USR1
no_proxy=$host,${no_proxy:-${NO_PROXY:-}} \
    srun --exclude="$host" --nodes="$training_nodes" --ntasks=$((training_nodes * SLURM_NTASKS_PER_NODE)) \
    --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" vl-lightning fit "$@" \
    --model.objective.engine "{class_path: VLLM, init_args: {url: '$url', api_key_env: VLLM_API_KEY}}" &
training=$!
# The signal cuts a wait short.
while kill -0 "$training" 2> /dev/null; do wait "$training" || true; done
wait "$training"
