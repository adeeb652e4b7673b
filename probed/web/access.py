"""Who may read and write.

Access depends on the address that probed listens on, not on the peer's: behind a local proxy every
peer looks local.
"""

import hmac
import ipaddress
import logging
import os
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path

from probed.config.paths import TOKEN_FILE
from probed.text import keep_secret, quote
from probed.web.backend import Rejected

log = logging.getLogger(__name__)

_TOKEN = re.compile(rb"[!-~]{16,512}")
_HOST = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:]+))(?::\d*)?")
_TOKEN_HINT = 'send "Authorization: Bearer TOKEN" with the file "token" in probed\'s state folder'


class Permission(Enum):
    READ = auto()
    WRITE = auto()  # turns and reports, from applications
    PROXY = auto()  # all that the proxy's token allows
    OPERATE = auto()


@dataclass(frozen=True, slots=True)
class Caller:
    trusted: bool  # may see model text
    has_token: bool  # may also see other programs' logs and command lines


@dataclass(frozen=True, slots=True)
class Access:
    token: str
    host: str  # as `listen` spells it
    loopback: bool

    def authorize(self, need: Permission, headers: Mapping[str, str]) -> Caller:
        """What this caller may see. Raises Rejected if it lacks the permission."""
        # Browsers add these to every write, and a page can neither forge nor remove them.
        if need is not Permission.READ and ("Origin" in headers or "Sec-Fetch-Site" in headers):
            raise Rejected(403, "a web page may not write to probed")
        authorization = headers.get("Authorization")
        if authorization and _carries(authorization, self.token):
            return Caller(trusted=True, has_token=True)
        if need is Permission.PROXY and _carries(authorization or "", proxy_token(self.token)):
            return Caller(trusted=False, has_token=False)
        host = headers.get("Host")
        if self.loopback and host and not self._safe_from_rebinding(host):
            raise Rejected(403, f"Host {quote(host)} is not local; use localhost or 127.0.0.1")
        if not (need is Permission.READ or (need is Permission.WRITE and self.loopback)):
            problem = "the token is wrong" if authorization else "this needs the token"
            raise Rejected(401, f"{problem}: {_TOKEN_HINT}")
        return Caller(trusted=self.loopback, has_token=False)

    def _safe_from_rebinding(self, host: str) -> bool:
        """Whether `Host` is an address or a local name. Anyone's DNS can point other names here."""
        found = _HOST.fullmatch(host)
        if not found:
            return False
        name = (found["v6"] or found["name"]).lower().removesuffix(".")
        if name in ("localhost", self.host.lower()) or name.endswith(".localhost"):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def _carries(authorization: str, token: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(
        given.strip().encode(errors="replace"), token.encode()
    )


@lru_cache(maxsize=1)
def proxy_token(token: str) -> str:
    """The proxy's token. It changes with the operator's, and does not give that one away."""
    return keep_secret(hmac.new(token.encode(), b"proxy", "sha256").hexdigest())


def load_token(state_dir: Path) -> str:
    """The operator's token, made on first use. If it cannot be saved, it is kept in memory."""
    path = state_dir / TOKEN_FILE
    if stored := _read_token(path):
        return keep_secret(stored)
    token = keep_secret(secrets.token_urlsafe(32))
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(token + "\n")
    except OSError as error:
        log.error(
            "cannot write %s (%s): pause, resume and rebaseline will be refused until probed is "
            "restarted with a writable state folder",
            path,
            error.strerror,
        )
    return token


def _read_token(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            stored = file.read(1024).strip()
            mode = os.fstat(file.fileno()).st_mode
    except OSError:
        return None
    # A group may be given the token on purpose. A world-readable one may have leaked.
    if mode & 0o006 or not _TOKEN.fullmatch(stored):
        log.warning("%s is open to every user or holds no usable token; replacing it", path)
        return None
    return stored.decode()
