from probed.proxy.inspection import Openings as Openings  # FORWARD
