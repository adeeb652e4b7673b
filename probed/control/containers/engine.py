from probed.control.engine import Engine as Engine  # FORWARD
