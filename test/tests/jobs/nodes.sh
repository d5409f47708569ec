#!/bin/sh
# Makes the nodes a, b and c: network namespaces on one bridge. For use inside a private host.
set -eu
mount -t tmpfs run /run
ip link add switch type bridge
ip address add 192.0.2.254/24 dev switch
ip link set switch up
echo "127.0.0.1 localhost" >hosts
number=0
for node in a b c; do
    number=$((number + 1))
    ip netns add $node
    ip link add "to-$node" type veth peer name eth0 netns $node
    ip link set "to-$node" master switch up
    ip -n $node address add 192.0.2.$number/24 dev eth0
    ip -n $node link set eth0 up
    ip -n $node link set lo up
    echo "192.0.2.$number $node" >>hosts
done
echo "192.0.2.254 $(hostname)" >>hosts
mount --bind hosts /etc/hosts
