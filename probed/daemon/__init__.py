"""The running service: it feeds probes to the state machine, and carries out what that decides.

run         start, signals, reload, stop
core        the parts, wired from the settings
schedule    when each target is probed
watch       one target: its rounds, turns and reports
supervisor  one unit: its state machine and its restarts
handles     how a unit is asked and restarted
gate        one restart at a time on the box, and at most N in the fleet
"""
