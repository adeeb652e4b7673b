"""What happened to each target, for `probed report`. Nothing here does I/O or reads a clock.

stretches  amounts tied to stretches of time, so that any range can be added up
outages    one outage, from its first failure to its cure
summary    daily figures, and the report that adds up days and outages over a range
upgrade    both of those for a store of 0.1.0
"""
