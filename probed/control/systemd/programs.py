from probed.host.programs import MODEL_SERVERS as MODEL_SERVERS  # FORWARD
from probed.host.programs import names as names  # FORWARD
