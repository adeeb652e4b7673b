from probed.proxy.messages import MESSAGE_MAX_BYTES as MESSAGE_MAX_BYTES  # FORWARD
