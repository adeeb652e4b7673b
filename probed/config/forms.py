from probed.config.values import read_form as read_form  # FORWARD
