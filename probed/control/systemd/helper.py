from probed.control.systemd import jobs

SOCKET, call = jobs.HELPER_SOCKET, jobs.call_helper  # FORWARD
