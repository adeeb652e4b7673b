"""The rule that lets the service restart its units, and the question whether it may."""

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

from probed.control.systemd import errors, helper
from probed.control.systemd.errors import BusError, BusRefused
from probed.control.systemd.names import PLACEHOLDER
from probed.control.systemd.rights import QUESTIONS, RESTART_VERBS
from probed.setup.steps import capture

ACTION = "org.freedesktop.systemd1.manage-units"
NO_POLKIT = "install polkit (`apt install polkitd`, `dnf install polkit`), then install again"

_INSTANCE = r"[A-Za-z0-9:_.\\-]+"  # all that an escaped model name can hold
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


def rule(shipped: str, units: Collection[str], user: str, started: Collection[str] = ()) -> str:
    """The shipped rule, for these real names and `{model}` templates. No I/O.

    `started` are the units that it may start, and not restart.
    """
    names = sorted(unit for unit in units if PLACEHOLDER not in unit)
    listed = json.dumps(names)
    text = _replaced(shipped, '== "probed"', f"== {json.dumps(user)}")
    text = text.replace("`probed`", f"`{json.dumps(user)[1:-1]}`")
    if templates := sorted(set(units) - set(names)):
        listed += f";\n  var templates = {json.dumps(list(map(_pattern, templates)))}"
        text = _replaced(text, _IS_LISTED, _IS_LISTED_OR_MATCHES)
    text = _replaced(text, '["llama.service"]', listed)
    return text + _START_RULE % (json.dumps(user), json.dumps(sorted(started))) if started else text


def helper_script(shipped: str, units: Collection[str], started: Collection[str]) -> str:
    """What stands in for `rule` on polkit 0.105, with the same rights. No I/O."""
    for example, names in (("llama.service", units), ("rescue.service", started)):
        globs = ("?*".join(map(shlex.quote, name.split(PLACEHOLDER))) for name in sorted(names))
        listed = " | ".join(globs) or "''"  # which no unit is called
        shipped = _replaced(shipped, f"in {example}) ;;", f"in {listed}) ;;")
    return shipped


def allows(user: str, unit: str, verbs: Collection[str] = RESTART_VERBS) -> bool | None:
    """Ask the helper and polkit, as only root can. Restarts nothing. None: no answer.

    polkit judges a process, so one is started as that user.
    """
    account = pwd.getpwnam(user)
    if account.pw_uid == 0:
        return True  # systemd does not ask polkit about root
    with suppress(OSError, BusError):
        theirs = helper.SOCKET.stat().st_uid == account.pw_uid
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
        started = Path(f"/proc/{subject.pid}/stat").read_text().rpartition(")")[2].split()[19]
        process = f"{subject.pid},{started},{account.pw_uid}"
        ask = ("pkcheck", "--action-id", ACTION, "--process", process, "--detail", "unit", unit)
        codes = {capture((*ask, "--detail", "verb", verb))[0] for verb in verbs}
    return False if codes & _NOT_AUTHORIZED else True if codes == {0} else None


async def _helper_allows(unit: str, verb: str) -> bool:
    method, mode = QUESTIONS[verb]
    try:
        await helper.call(method, unit, mode)
    except BusRefused as error:
        return error.name not in errors.NOT_PERMITTED
    return False  # nothing listens: systemd never accepts the question


def _pattern(template: str) -> str:
    parts = (re.sub(r"[.\\]", r"\\\g<0>", part) for part in template.split(PLACEHOLDER))
    return f"^{_INSTANCE.join(parts)}$"


def _replaced(text: str, old: str, new: str) -> str:
    assert text.count(old) == 1, f"the shipped rule has changed: {old}"
    return text.replace(old, new)
