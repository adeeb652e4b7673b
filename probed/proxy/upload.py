from probed.proxy.request import RequestFacts as RequestFacts  # FORWARD
