"""The running service: it feeds probe results to `probed.recovery`, and does what that decides.

run         start, signals, the watchdog, stop
app         wires the parts together, and serves the web routes' requests
reload      reads the config again
host        the outside world, as the daemon is given it
schedule    when each target's rounds run
target      one target's loop: probe, judge, send the results to its units
users       takes in the proxy's updates and applications' reports
traffic     counts those reports
units       finds each model's unit, and its supervisor
supervisor  one unit's loop: step the state machine, then act
stored      what is kept for the next probed: pauses, runs, and who holds a port
drill       a restart for practice
readiness   whether polkit and etcd would allow a restart
report/     status, log lines, alerts, incidents and outages
"""
