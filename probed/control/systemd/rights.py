from probed.control.systemd import jobs

QUESTIONS, RESTART_VERBS = jobs.TEST_CALLS, jobs.RESTART_VERBS  # FORWARD
