"""The running service: it feeds probes to the state machine, and carries out what that decides.

run         start, signals, stop
reload      reading the config anew
app         the parts, wired from the settings
schedule    when each target's rounds run
target      one target's loop: probe, judge, send events
units       which supervisor a model's unit has
supervisor  one unit's inbox: step, then act
control     how a unit is asked and restarted
host        what this machine shows of a server
slots       the fleet's restart slots
leases      the turns that applications declare
drill       a restart for practice
readiness   whether polkit and etcd would allow a restart
report/     status, log lines, alerts, incidents and outages
"""
