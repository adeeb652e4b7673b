"""What goes wrong between probed and systemd, in words that say what to do."""

from probed.model.units import Scope

_BUS = "org.freedesktop.DBus.Error."
_SYSTEMD = "org.freedesktop.systemd1."

INVALID_NAME = _BUS + "InvalidArgs"
CONFLICTING_JOB = _SYSTEMD + "TransactionIsDestructive"
NO_REPLY = _BUS + "NoReply"
NOT_BY_HAND = _SYSTEMD + "OnlyByDependency"
POLKIT_SAYS_NO = _BUS + "InteractiveAuthorizationRequired"
# UnitMasked is about polkit.service: systemd asks that before it looks at the unit.
NOT_PERMITTED = frozenset({POLKIT_SAYS_NO, _BUS + "AccessDenied", _SYSTEMD + "UnitMasked"})
NO_MANAGER = frozenset({_BUS + "ServiceUnknown", _BUS + "NameHasNoOwner"})


class BusError(Exception):
    """A call that failed. Unless it is `Unanswered`, it had no effect."""


class Unanswered(BusError):
    """The call was sent, and may or may not have been carried out."""


class BusRefused(BusError):
    """The answer was the D-Bus error `name`."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message or name)
        self.name = name


def systemctl(scope: Scope) -> str:
    return "systemctl --user" if scope == "user" else "systemctl"


def no_bus(scope: Scope, why: str) -> str:
    if scope == "user":
        return (
            f"cannot reach the user's systemd ({why}); run probed as that user "
            "(`probed install --user`), with dbus-user-session installed and "
            "`loginctl enable-linger` set"
        )
    return (
        f"cannot reach systemd on the system bus ({why}); check `systemctl status dbus`, "
        "or use `restart_command` where there is no systemd"
    )


def not_loaded(unit: str, load_state: str, scope: Scope) -> str:
    if load_state == "not-found":
        return (
            f"{unit} does not exist; set `unit` and `scope` to a unit that "
            f"`{systemctl(scope)} list-unit-files` shows"
        )
    if load_state == "masked":
        return f"{unit} is masked; `{systemctl(scope)} unmask {unit}` lets it run again"
    return f"{unit} has an invalid unit file; `{systemctl(scope)} status {unit}` says why"


def refused(verb: str, unit: str, error: BusRefused) -> str:
    """Why systemd would not restart, or start, a unit that is known to exist."""
    if error.name == POLKIT_SAYS_NO:
        return f"polkit does not let probed {verb} {unit}; run `sudo probed install` again"
    if error.name in NOT_PERMITTED:
        return (
            f"systemd does not let probed {verb} {unit} ({error}); check that polkit is "
            "installed and running, then run `sudo probed install` again"
        )
    if error.name == NOT_BY_HAND:
        return (
            f"systemd lets nobody {verb} {unit}; drop its RefuseManualStart and "
            "RefuseManualStop, or name another unit"
        )
    return f"systemd refused to {verb} {unit}: {error}"
