"""What the hardened unit can see of the file system."""

import os
import pwd
import stat
from pathlib import Path

HOMES = (Path("/home"), Path("/root"), Path("/run/user"), Path("/var/home"))
TEMPORARY = (Path("/tmp"), Path("/var/tmp"))


def is_hidden(path: Path) -> bool:
    """By ProtectHome= or PrivateTmp=."""
    return any(map(path.is_relative_to, HOMES + TEMPORARY))


def is_closed(path: Path, user: str) -> bool:
    """Whether permissions keep `user` from reading it. False where it cannot be examined.

    A hidden path gets mounted by itself, so the folders above it do not matter.
    """
    try:
        account = pwd.getpwnam(user)
        uid, groups = account.pw_uid, os.getgrouplist(user, account.pw_gid)
    except KeyError:  # it is about to be created
        uid, groups = -1, []

    def allows(each: Path, wanted: int) -> bool:
        found = each.stat()
        shift = 6 if found.st_uid == uid else 3 if found.st_gid in groups else 0
        return uid == 0 or (found.st_mode >> shift) & wanted == wanted

    try:
        above = [] if is_hidden(path) else path.parents
        wanted = stat.S_IROTH | (stat.S_IXOTH if path.is_dir() else 0)
        return not (allows(path, wanted) and all(allows(each, stat.S_IXOTH) for each in above))
    except OSError:
        return False
