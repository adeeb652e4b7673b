from probed.control import errors
from probed.control.errors import NOT_PERMITTED as NOT_PERMITTED  # FORWARD
from probed.control.errors import BusError as BusError  # FORWARD
from probed.control.errors import BusRefused as BusRefused  # FORWARD
from probed.control.errors import systemctl as systemctl  # FORWARD
from probed.model.units import Scope


def no_bus(scope: Scope, why: str) -> str:  # FORWARD
    return str(errors.no_bus(scope, why))
