#!/bin/sh
# Stands in for ssh: `remote.sh NODE COMMAND...` runs a command line on a node of nodes.sh.
set -eu
node=$1
shift
exec ip netns exec "$node" unshare --uts sh -c "hostname $node && $*"
