from probed.proxy.request import Route as Route  # FORWARD
