"""The daemon, which connects training and gossip to threads, sockets and the disk."""
