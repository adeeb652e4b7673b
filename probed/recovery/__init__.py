"""When to restart a unit, and why not: `step(unit, event, now) -> (unit, actions)`.

Nothing here does I/O or reads a clock; `now` is monotonic seconds. State belongs to the unit,
since targets can share one, and evidence belongs to one run of its server.

    state      what is remembered, and the policy
    events     what comes in and what goes out
    evidence   how one model's readings add up to a sustained failure
    proof      what must be known before a restart
    ledger     the life of one attempt
    restraint  cooldown, budget, restart slots and the other reasons to hold a restart
    drills     when a sound server may be restarted for practice
    machine    the transitions
    view       a target's state in plain words
    downtime   what its state means for the record of outages
    planning   when to probe next, and which unit a model's reading goes to
"""
