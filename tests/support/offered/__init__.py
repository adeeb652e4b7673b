"""What probed offers to programs, as a table of things and their traits.

A thing's name is its path, such as `command > check > --json`. To record a release, run this from
the root of a checkout of it, with this tree on PYTHONPATH if it lacks this folder:

    python -m tests.support.offered > tests/unit/released/VERSION.json
"""

INSIDE = " > "
_BOUNDS = {"above": max, "least": max, "most": min}  # each with the way to the stricter of two


def path(*parts):
    return INSIDE.join(map(str, parts))


def breaks(released, now):
    """One sentence for each way in which `now` offers less than `released`."""
    for name, traits in released.items():
        if name in now:
            yield from _changes(name, traits, now[name])
        elif _parent(name) in now or _parent(name) not in released:
            yield f"{name} is gone"
    for name, traits in now.items():
        if name not in released and _parent(name) in released and traits.get("required"):
            yield f"{name} is new and required"


def _parent(name):
    return name.rpartition(INSIDE)[0]


def _changes(name, was, now):
    if now.get("required") and not was.get("required"):
        yield f"{name} is now required"
    for bound, stricter in _BOUNDS.items():
        if bound in now and (bound not in was or stricter(was[bound], now[bound]) != was[bound]):
            yield f"{name} allows less: {bound} was {was.get(bound)}, and is {now[bound]}"
    for trait in sorted(was.keys() - {"required", *_BOUNDS}):
        if trait not in now:
            yield f"{name} has lost its {trait}, which was {was[trait]!r}"
        elif now[trait] != was[trait]:
            yield f"{name} has changed: {trait} was {was[trait]!r}, and is {now[trait]!r}"
