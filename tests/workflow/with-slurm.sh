#!/usr/bin/env bash
# Runs a command beside a one-node SLURM cluster. Needs root, and Debian's slurmctld, slurmd,
# slurm-client, munge and iproute2.
#
# The cluster has its own network, mounts and processes: it can reach nothing but its loopback, and
# the kernel ends all that it started when this script ends, however that happens.
set -euo pipefail

if [[ $$ != 1 ]]; then
    exec unshare --net --mount --pid --mount-proc --fork --kill-child "$0" "$@"
fi

# With 127.0.0.1 alone, getaddrinfo finds no configured address and slurmctld dies.
ip link set lo up
ip address add 127.0.0.2/8 dev lo

# SLURM_CONF would not do: the executor plugin hides it from srun.
home=/etc/slurm
mount -t tmpfs -o mode=755 slurm $home
mkdir $home/{state,spool}
host=$(hostname -s)

echo CgroupPlugin=cgroup/v1 >$home/cgroup.conf
cat >$home/slurm.conf <<CONF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$home/munge.socket
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MinJobAge=3600
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true
NodeName=$host NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
CONF

mungekey --create --keyfile $home/munge.key
munged --force --socket $home/munge.socket --key-file $home/munge.key \
    --pid-file $home/munged.pid --seed-file $home/munged.seed --log-file $home/munged.log
slurmctld -D &>$home/slurmctld.log &
slurmd -D &>$home/slurmd.log &
if ! timeout 60 sh -c 'until [ "$(sinfo --noheader --format %T)" = idle ]; do sleep 0.2; done'; then
    tail $home/*.log >&2
    exit 1
fi

timeout --kill-after 10 20m "$@"
