import sys  # FORWARD

from probed.config import paths  # FORWARD
from probed.config.paths import UNIT as UNIT  # FORWARD
from probed.config.paths import config_in as config_in  # FORWARD
from probed.config.paths import environment as environment  # FORWARD
from probed.config.paths import find_config as find_config  # FORWARD
from probed.config.paths import installed as installed  # FORWARD
from probed.config.paths import service_of as service_of  # FORWARD

sys.modules[__name__] = paths  # FORWARD
