"""What happened to each target, for `probed report`. Nothing here does I/O or reads a clock.

outages  one outage, from its first failure to its cure
days     one target's figures for one day
summary  both, added up over a range
"""
