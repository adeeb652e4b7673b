from probed.proxy.inspection import ReplyWatch as ReplyWatch  # FORWARD
