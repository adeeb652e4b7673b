"""When to restart a unit, and why not: `step(unit, event, now) -> (unit, actions)`.

Nothing here does I/O or reads a clock; `now` is monotonic seconds. State belongs to the unit,
since targets can share one. Evidence belongs to one run of its server.

    state          what is remembered of a unit and its targets
    events         what goes into `step`, and the actions that come out
    machine        `step` itself
    evidence       how one model's probe results add up to a sustained failure
    leaks          whether a server's memory is on course for its limit
    runs           when a new run of the server begins, and the grace that it gets
    holds          `decide`: which restart is due, and what holds it
    preconditions  what must be known before any restart
    ledger         the life of one attempt, and the restart budget

These read the state, and change nothing:

    view           a target's state in plain words
    planning       when to probe next, and which models
    admission      what the proxy may let pass
    downtime       what goes into the record of outages
"""
