from probed.config.loader import load_with_timeout  # FORWARD

load_apart = load_with_timeout  # FORWARD
