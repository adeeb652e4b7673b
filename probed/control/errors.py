"""What can go wrong when probed reads or restarts a unit."""

from probed.model.commands import LOG_LINES
from probed.model.units import Outcome, Phase, Scope, UnitStatus

_BUS = "org.freedesktop.DBus.Error."
_SYSTEMD = "org.freedesktop.systemd1."

# Names of D-Bus errors.
INVALID_NAME = _BUS + "InvalidArgs"
CONFLICTING_JOB = _SYSTEMD + "TransactionIsDestructive"
NO_REPLY = _BUS + "NoReply"
NOT_BY_HAND = _SYSTEMD + "OnlyByDependency"
POLKIT_SAYS_NO = _BUS + "InteractiveAuthorizationRequired"
# UnitMasked means that polkit.service is masked: systemd asks polkit before it looks at the unit.
NOT_PERMITTED = frozenset({POLKIT_SAYS_NO, _BUS + "AccessDenied", _SYSTEMD + "UnitMasked"})
NO_MANAGER = frozenset({_BUS + "ServiceUnknown", _BUS + "NameHasNoOwner"})


class RecoveryError(Exception):
    """A restart did not lead to a new start."""

    def __init__(self, outcome: Outcome, detail: str) -> None:
        super().__init__(detail)
        self.outcome = outcome
        self.detail = detail


class ManagerError(Exception):
    """A request to systemd or to a container engine failed."""

    def __init__(self, detail: str, fix: str = "", *, no_access: bool = False) -> None:
        # What a unit reads as, if the request was to read it.
        self.status = UnitStatus(phase=Phase.UNKNOWN, detail=detail, fix=fix, no_access=no_access)
        super().__init__(self.status.explanation)


class BusError(ManagerError):
    """A D-Bus call failed. Unless it is `BusUnanswered`, it had no effect."""


class BusUnanswered(BusError):
    """The call was sent, and may or may not have been carried out."""


class BusRefused(BusError):
    """The answer was the D-Bus error `name`."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message or name)
        self.name = name


class EngineError(ManagerError):
    """A request to a container engine failed. Unless it is `EngineUnanswered`, it had no effect."""


class EngineUnanswered(EngineError):
    """The request was sent, and may or may not have been carried out."""


class EngineRefused(EngineError):
    """The answer was an HTTP error."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(f"the container engine answered {code}: {message}")
        self.code = code


def no_bus(scope: Scope, why: str, kind: type[BusError] = BusError) -> BusError:
    """The error for a systemd that cannot be reached."""
    if scope == "user":
        return kind(
            f"cannot reach the user's systemd ({why})",
            "run probed as that user (`probed install --user`), with dbus-user-session installed "
            "and `loginctl enable-linger` set",
        )
    return kind(
        f"cannot reach systemd on the system bus ({why})",
        "check `systemctl status dbus`, or use `restart_command` where there is no systemd",
    )


def systemctl(scope: Scope) -> str:
    """The command to suggest in a fix."""
    return "systemctl --user" if scope == "user" else "sudo systemctl"


def journalctl(scope: Scope, *, whole: bool = False) -> str:
    """Likewise, for a unit's log. The unit's name follows."""
    reader = "journalctl" if scope == "user" else "sudo journalctl"
    tail = "" if whole else f" -n {LOG_LINES}"
    return f"{reader}{tail} {'--user-unit' if scope == 'user' else '-u'}"
