from probed.control.port_owner import may_serve as may_serve  # FORWARD
from probed.control.port_owner import related_units

ties = related_units  # FORWARD
