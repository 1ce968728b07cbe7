"""Real daemons on test networks, and the faults to inflict on them. Tests and benchmarks share it."""
