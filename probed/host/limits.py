from probed.host.processes import raise_file_limit as raise_file_limit  # FORWARD
