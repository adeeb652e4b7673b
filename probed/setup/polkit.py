"""Write the polkit rule that lets the service restart its units, and test that it works."""

import asyncio
import json
import os
import pwd
import re
import shlex
import subprocess
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from probed.control import errors
from probed.control.errors import BusError, BusRefused
from probed.control.systemd import jobs
from probed.control.systemd.jobs import RESTART_VERBS, TEST_CALLS
from probed.control.systemd.names import PLACEHOLDER
from probed.setup.steps import capture

ACTION = "org.freedesktop.systemd1.manage-units"
NO_POLKIT = (
    "install polkit (`sudo apt install polkitd` or `sudo dnf install polkit`), "
    "then run `sudo probed install` again"
)

_INSTANCE = r"[A-Za-z0-9:_.\\-]+"  # the characters of an escaped model name
_IS_LISTED = 'units.indexOf(action.lookup("unit")) >= 0'
_IS_LISTED_OR_MATCHES = (
    f"({_IS_LISTED} ||\n"
    '       templates.some(function (t) { return new RegExp(t).test(action.lookup("unit")); }))'
)
_START_RULE = f"""// And start these, each a target's `escalate_unit`.
polkit.addRule(function (action, subject) {{
  if (action.id == "{ACTION}" &&
      subject.user == %s &&
      %s.indexOf(action.lookup("unit")) >= 0 &&
      action.lookup("verb") == "start") {{
    return polkit.Result.YES;
  }}
}});
"""
_NOT_AUTHORIZED = {1, 2}  # pkcheck's codes for "no", and for "only with a password"


def rule(shipped: str, units: Collection[str], user: str, startable: Collection[str] = ()) -> str:
    """Fill in the shipped rule, so that `user` may restart `units` and start `startable`.

    A unit is a real name, not an alias, or a `{model}` template. No I/O.
    """
    names = sorted(unit for unit in units if PLACEHOLDER not in unit)
    listed = json.dumps(names)
    text = _replaced(shipped, '== "probed"', f"== {json.dumps(user)}")
    text = text.replace("`probed`", f"`{json.dumps(user)[1:-1]}`")
    if templates := sorted(set(units) - set(names)):
        listed += f";\n  var templates = {json.dumps(list(map(_pattern, templates)))}"
        text = _replaced(text, _IS_LISTED, _IS_LISTED_OR_MATCHES)
    text = _replaced(text, '["llama.service"]', listed)
    return (
        text + _START_RULE % (json.dumps(user), json.dumps(sorted(startable)))
        if startable
        else text
    )


def helper_script(shipped: str, units: Collection[str], startable: Collection[str]) -> str:
    """Fill in the script that grants the same rights as `rule` on polkit 0.105. No I/O."""
    for example, names in (("llama.service", units), ("rescue.service", startable)):
        globs = ("?*".join(map(shlex.quote, name.split(PLACEHOLDER))) for name in sorted(names))
        listed = " | ".join(globs) or "''"  # an empty pattern matches no unit
        shipped = _replaced(shipped, f"in {example}) ;;", f"in {listed}) ;;")
    return shipped


def allows(user: str, unit: str, verbs: Collection[str] = RESTART_VERBS) -> bool | None:
    """Whether `user` may restart `unit`, or None if polkit does not answer. Needs root.

    Restarts nothing. polkit judges a process, so this starts an idle one as that user.
    """
    account = pwd.getpwnam(user)
    if account.pw_uid == 0:
        return True  # systemd does not ask polkit about root
    with suppress(OSError, BusError):
        theirs = jobs.HELPER_SOCKET.stat().st_uid == account.pw_uid
        if theirs and all(asyncio.run(_helper_allows(unit, verb)) for verb in verbs):
            return True
    groups = os.getgrouplist(user, account.pw_gid)
    with subprocess.Popen(
        ["cat"],
        stdin=subprocess.PIPE,
        user=account.pw_uid,
        group=account.pw_gid,
        extra_groups=groups,
    ) as subject:
        stat = Path(f"/proc/{subject.pid}/stat").read_text()
        start_time = stat.rpartition(")")[2].split()[19]
        process = f"{subject.pid},{start_time},{account.pw_uid}"
        ask = ("pkcheck", "--action-id", ACTION, "--process", process, "--detail", "unit", unit)
        codes = {capture((*ask, "--detail", "verb", verb))[0] for verb in verbs}
    return False if codes & _NOT_AUTHORIZED else True if codes == {0} else None


async def _helper_allows(unit: str, verb: str) -> bool:
    method, mode = TEST_CALLS[verb]
    try:
        await jobs.call_helper(method, unit, mode)
    except BusRefused as error:
        return error.name not in errors.NOT_PERMITTED
    return False  # systemd always refuses this test call, so no helper is listening


def _pattern(template: str) -> str:
    """A JavaScript regular expression for every instance of a template."""
    parts = (re.sub(r"[.\\]", r"\\\g<0>", part) for part in template.split(PLACEHOLDER))
    return f"^{_INSTANCE.join(parts)}$"


def _replaced(text: str, old: str, new: str) -> str:
    assert text.count(old) == 1, f"the shipped rule has changed: {old}"
    return text.replace(old, new)
