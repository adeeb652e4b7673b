from probed.history.summary import DAY_S as DAY_S  # FORWARD
from probed.history.summary import Day as Day  # FORWARD
from probed.history.summary import Mean as Mean  # FORWARD
from probed.history.summary import known_sum as known_sum  # FORWARD
