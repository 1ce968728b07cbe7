"""Measurements of real daemons under real faults, which take a clock or a long time."""
