from probed.config.document import CannotExtend as CannotExtend  # FORWARD
from probed.config.document import with_targets as with_targets  # FORWARD
