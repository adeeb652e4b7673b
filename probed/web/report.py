from probed.web.views import OUTAGES_DEFAULT as OUTAGES_DEFAULT  # FORWARD
from probed.web.views import OUTAGES_MAX as OUTAGES_MAX  # FORWARD
from probed.web.views import SINCE_MAX_S as SINCE_MAX_S  # FORWARD
from probed.web.views import report as report  # FORWARD
