"""Whole fleets in memory, on a virtual clock. They run the daemon's own gossip, steps and recovery."""
