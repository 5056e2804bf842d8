#!/bin/bash
# Starts a real SLURM on loopback and trains two jobs of two tasks: one unbroken, and one that is signalled and
# requeued. Exits with 0 if their weights are the same bit for bit. Needs root, and vl-lightning on the PATH.
#
# usage: local_cluster.sh [REQUEUES=1] [STRATEGY=deepspeed_stage_3]
#        local_cluster.sh -- COMMAND...    runs your own command on that cluster instead, in the present folder
set -euo pipefail
requeues=${1:-1}
strategy=${2:-deepspeed_stage_3}
started_in=$PWD
here=$(dirname "$(realpath "$0")")
PATH=$PATH:/usr/sbin:/sbin

fail() {
    echo "error: $*" >&2
    [[ -z ${CLUSTER:-} ]] || tail -n 25 "$CLUSTER"/*.log >&2
    exit 1
}

if [[ $$ != 1 || -z ${CLUSTER:-} ]]; then
    unset CLUSTER
    [[ $requeues =~ ^([1-9][0-9]*|--)$ ]] || fail "REQUEUES is '$requeues'; give a number from 1."
    [[ $EUID == 0 ]] || fail "slurmd and the private network need root."
    command -v vl-lightning >/dev/null || fail "vl-lightning is not on the PATH. Activate its environment."
    if ! hash slurmctld slurmd sbatch munged ip 2>/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends slurm-wlm munge iproute2
    fi
    folder=$(mktemp -d /tmp/vl-slurm.XXXXXX)
    # The script goes on as process 1 of a new namespace. When that ends, the kernel ends all that it started.
    CLUSTER=$folder unshare --net --uts --pid --mount-proc --fork --kill-child bash "$0" "$@" &
    trap 'jobs -rp | xargs -r kill -KILL; wait; rm -rf "$folder"' EXIT
    wait $!
    exit
fi

wait_for() { # what, then the command that tests it
    local deadline=$((SECONDS + 600))
    until "${@:2}"; do
        ((SECONDS < deadline)) || fail "Waited in vain for $1."
        sleep 0.1
    done
}

start_cluster() {
    echo localhost >/proc/sys/kernel/hostname 2>/dev/null || hostname localhost
    ip link set lo up
    ip address add 127.0.0.2/8 dev lo # getaddrinfo gives nothing while 127.0.0.1 is the only address
    chmod 755 .
    mkdir state spool
    (umask 077 && head -c 128 /dev/urandom >munge.key)
    munged --foreground --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \
        --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed" &>munge.log &
    echo CgroupPlugin=cgroup/v1 >cgroup.conf
    cat >slurm.conf <<END
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$PWD/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
MinJobAge=3600
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=localhost Default=YES State=UP
END
    wait_for munge test -S munge.socket
    slurmctld -D &>slurmctld.log &
    slurmd -D &>slurmd.log &
    wait_for "the node" node_is_idle
}

node_is_idle() { [[ $(sinfo --noheader --format=%T 2>/dev/null) == idle ]]; }

submit() { # the shipped script, less its GPUs
    grep -v -- --gpus-per-node "$here/../../vl_lightning/recipes/one_node.sbatch" >job.sbatch
    sbatch --parsable --ntasks-per-node=2 --cpus-per-task=1 --output="$1.log" job.sbatch \
        --model.name_or_path demo:model --model.lora.dropout 0.1 --model.optimizer.lr 1e-3 \
        --data.train synthetic --data.synthetic.count 28 --data.synthetic.length 48 \
        --data.global_batch_size 4 --data.num_workers 1 --trainer.accelerator cpu --trainer.strategy "$strategy" \
        --trainer.max_steps $((20 + 12 * requeues)) --trainer.default_root_dir "$1"
}

job_is() { # a job and a state. A job that has ended in another state fails the script.
    local state
    state=$(squeue --noheader --states=all --jobs="$1" --format=%T)
    [[ $state == "$2" || $state =~ ^(PENDING|RUNNING|COMPLETING)$ ]] || fail "Job $1 is $state, not $2."
    [[ $state == "$2" ]]
}

has_tasks() { job_is "$1" RUNNING && [[ $(squeue --noheader --steps --jobs="$1" --format=%j) == *vl-lightning* ]]; }
steps_done() { if [[ -f broken/metrics.csv ]]; then grep -c '^[0-9]' broken/metrics.csv || true; else echo 0; fi; }
has_passed() { (($(steps_done) > $2)) || { job_is "$1" RUNNING && false; }; }

cd "$CLUSTER"
unset "${!SLURM_@}" "${!SBATCH_@}"
export SLURM_CONF=$PWD/slurm.conf VL_LIGHTNING_CACHE=$PWD/cache GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1
export CUDA_VISIBLE_DEVICES=
start_cluster
if [[ $requeues == -- ]]; then
    cd "$started_in"
    "${@:2}"
    exit
fi
unbroken=$(submit unbroken)
job=$(submit broken)
for ((round = 1; round <= requeues; round++)); do
    before=$(steps_done)
    wait_for "the tasks to start" has_tasks "$job"
    if ((round % 3 == 2)); then
        sleep 2 # this signal comes while the libraries load
    else
        wait_for "a step" has_passed "$job" "$before"
    fi
    scancel --signal=USR1 "$job"
    wait_for "the requeue" job_is "$job" PENDING
    echo "Requeue $round after step $(steps_done)."
    scontrol update JobId="$job" StartTime=now # it would wait for two minutes
done
wait_for "the requeued job" job_is "$job" COMPLETED
wait_for "the unbroken job" job_is "$unbroken" COMPLETED

[[ $(scontrol show job "$job") == *"Restarts=$requeues "* ]] || fail "SLURM counts another number of restarts."
grep -q '^Resuming from' broken.log || fail "The requeued job did not resume."
! grep -q Traceback broken.log || fail "The requeued job crashed on the way."
cmp {broken,unbroken}/adapter/adapter_model.safetensors || fail "The weights differ."
cmp <(cut -d, -f1-3 broken/metrics.csv) <(cut -d, -f1-3 unbroken/metrics.csv) || fail "The losses differ."
echo "$strategy, $requeues requeue(s), $(steps_done) steps: the same weights and losses as the unbroken run."
