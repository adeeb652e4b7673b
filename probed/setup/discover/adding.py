"""`probed init --add`: which servers a config lacks, and that config with them in it."""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from probed.config import Address, ConfigError, Settings, Target
from probed.config.document import read_document
from probed.config.extend import CannotExtend, with_targets
from probed.config.loader import load
from probed.config.spelling import url_address
from probed.host import sockets
from probed.setup.discover import starter
from probed.setup.discover.servers import Found


def why_not_new(found: Found, settings: Settings) -> str | None:
    [new] = starter.targets([found]).values()
    url, inside = found.port.url, found.port.container
    for name, old in settings.targets.items():
        if any(_leads_to(found, each) for each in (url_address(old.url), old.proxy) if each):
            return f"Already watched as {name}: {url}"
    for name, old in settings.targets.items():
        same_unit = new.unit and old.scope == new.scope and _has_unit(old, str(new.unit))
        if same_unit or (inside and old.container == inside.name):
            return (
                f"Left out {url}: it runs in the {'unit' if same_unit else 'container'} of {name}. "
                f"If {name} does not answer for it, add it by hand"
            )
    return None


def _leads_to(found: Found, address: Address) -> bool:
    if address.port != found.port.number:
        return False
    bound, loopback = found.port.listener.host, {"localhost", "127.0.0.1", "::1", "0.0.0.0", "::"}
    if address.host == bound or {address.host, bound} <= loopback:
        return True
    return bound in {"0.0.0.0", "::"} and _is_this_machine(address.host)


def _is_this_machine(host: str) -> bool:
    """By its own name or address. No name is looked up."""
    own = os.uname().nodename.lower()
    if host in {own, own.partition(".")[0], f"{own}.local"} or re.fullmatch(r"127\.[\d.]+", host):
        return True
    with suppress(OSError):
        return host in map(str, sockets.local_addresses())
    return False


def _has_unit(target: Target, unit: str) -> bool:
    names = target.unit.values() if isinstance(target.unit, Mapping) else [target.unit or ""]
    return any(re.fullmatch(".+".join(map(re.escape, n.split("{model}"))), unit) for n in names)


def extended(data: bytes, new: Mapping[str, Found]) -> bytes:
    """Raises CannotExtend, unless the result is valid and differs only by these targets."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "config.yaml")
        try:
            copy.write_bytes(data)
            before = load(copy)
            defaults = read_document(copy)[0].get("defaults") or {}
            entries = {name: starter.entry(name, each, defaults) for name, each in new.items()}
            copy.write_bytes(result := with_targets(data, entries))
            after = load(copy)
        except ConfigError as error:
            problem = replace(error.problems[0], line=0)
            raise CannotExtend(f"the result would not be valid ({problem})") from None
    kept = {name: target for name, target in after.targets.items() if name not in new}
    if replace(after, targets=kept) != before or not new.keys() <= after.targets.keys():
        raise CannotExtend("its other settings would change too")
    return result


def replace_file(path: Path, old: bytes, new: bytes) -> None:
    """Whole or not at all, behind any symlink, and with the same owner and permissions."""
    path = path.resolve()
    status = path.stat()
    if status.st_nlink > 1:
        raise CannotExtend("it has another hard link, which would keep the old text")
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".probed-")
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            os.fchown(descriptor, status.st_uid, status.st_gid)
            shutil.copystat(path, draft)  # with its ACL and its SELinux label
            file.write(new)
            file.flush()
            os.fsync(descriptor)
        if path.read_bytes() != old:
            raise CannotExtend("somebody changed it meanwhile")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
