#!/bin/sh
# Runs a one-node Slurm in the working directory, and prints "ready". For use inside a private host.
set -eu
# Slurm resolves names only where some interface other than loopback has an address.
ip link add outer type veth peer name inner
ip address add 192.0.2.1/24 dev outer
ip link set outer up
ip link set inner up
mkdir spool state
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
SlurmdSpoolDir=$PWD/spool
TmpFS=$PWD
StateSaveLocation=$PWD/state
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=8 State=UNKNOWN
PartitionName=all Nodes=ALL Default=YES State=UP
CONF
slurmctld -D &
until scontrol ping >/dev/null 2>&1; do sleep 0.1; done
slurmd -D &
until sinfo --noheader --format %T | grep -qx idle; do sleep 0.1; done
echo ready
wait
