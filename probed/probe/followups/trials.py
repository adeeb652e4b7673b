from probed.probe.followups.deep import Depth as Depth  # FORWARD
from probed.probe.followups.deep import Trial as Trial  # FORWARD
