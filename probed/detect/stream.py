from probed.detect.judge import LAYOUT as LAYOUT  # FORWARD
from probed.detect.judge import STEP_CHARS as STEP_CHARS  # FORWARD
