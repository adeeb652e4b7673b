from probed.detect.garbage import sole_character as sole_character  # FORWARD
from probed.detect.garbage import special_run as special_run  # FORWARD
from probed.detect.markup import END_OF_TURN as END_OF_TURN  # FORWARD
