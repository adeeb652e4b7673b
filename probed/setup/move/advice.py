"""What to tell a person who must move a server by hand. No I/O."""

from collections.abc import Mapping

from probed.config import Address, Target
from probed.config.values import url_address
from probed.setup.layout import Layout
from probed.setup.move.decide import Move, Sighting
from probed.setup.move.edit import Addresses
from probed.setup.move.ollama import VARIABLE
from probed.setup.proxy import url_of


def to_add(layout: Layout, target: Target, seen: Sighting, move: Move, why: str) -> str:
    steps = [config_changes(layout, move.changes), f"Run `{layout.command('install')}`."]
    if move.server:
        server = f"Make the server listen on {move.server}, and restart it: "
        steps = _paused(layout, target, [server + _how(target, seen, move.server), *steps])
    else:
        steps.append(f"Point applications at {move.changes[target.name].proxy}.")
    return _numbered(f"cannot set up the proxy of {target.name}, as {why}", layout, steps)


def to_remove(layout: Layout, target: Target, proxy: Address, why: str) -> str:
    steps = [
        config_changes(layout, {target.name: Addresses(url_of(proxy), None)}),
        f"Run `{layout.command('install')}`.",
        f"Make the server listen on {proxy}, and restart it.",
    ]
    problem = f"cannot take out the proxy of {target.name}, as {why}"
    return (
        f"{_numbered(problem, layout, _paused(layout, target, steps))}\n"
        f"To leave the server at {url_address(target.url)}, only remove `proxy`, `fallback` and "
        f"`end_loops`, run `{layout.command('install')}`, and point applications there."
    )


def config_changes(layout: Layout, changes: Mapping[str, Addresses]) -> str:
    each = (
        f"give {name} `url: {new.url}` and "
        + (f'`proxy: "{new.proxy}"`' if new.proxy else "no `proxy`, `fallback` or `end_loops`")
        for name, new in changes.items()
    )
    return f"In {layout.config}, {'; '.join(each)}."


def _how(target: Target, seen: Sighting, server: Address) -> str:
    listener = seen.listener
    if listener and listener.socket_unit:
        return f"set ListenStream={server} in {listener.socket_unit}."
    if listener and listener.forwards:
        return (
            f"publish its container's port with `-p {server}:PORT_INSIDE`, "
            "or change the address of the proxy that is in front of it."
        )
    if seen.is_ollama:
        return f"set {VARIABLE}={server} where it is set now, or else in its environment."
    place = f"the container {target.container}" if target.container else "its command line"
    if listener and listener.restartable and not target.container:
        place = f"the ExecStart= of {listener.unit}"
    return f"for most servers, put `--host {server.host} --port {server.port}` in {place}."


def _paused(layout: Layout, target: Target, steps: list[str]) -> list[str]:
    return [
        f"Run `{layout.command(f'pause {target.name} --mute')}`, so that probed sends no alert.",
        *steps,
        f"Run `{layout.command(f'resume {target.name}')}`.",
    ]


def _numbered(problem: str, layout: Layout, steps: list[str]) -> str:
    steps = [*steps, f"Check it with `{layout.command('doctor')}`."]
    lines = (f"  {number}. {step}" for number, step in enumerate(steps, 1))
    return "\n".join([f"{problem}. Nothing was changed. To do it by hand:", *lines])
