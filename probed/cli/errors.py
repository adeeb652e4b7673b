from probed.cli import USAGE_ERROR as USAGE_ERROR  # FORWARD
from probed.cli import Problem as Problem  # FORWARD
