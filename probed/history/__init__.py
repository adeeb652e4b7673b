"""What happened to each target, for `probed report`. Nothing here does I/O or reads a clock.

outages  one outage, from its first failure to its cure
summary  daily figures, and the report that adds up days and outages over a range
"""
