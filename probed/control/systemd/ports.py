from probed.host.sockets import flows as flows  # FORWARD
