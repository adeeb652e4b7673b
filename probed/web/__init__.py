"""The HTTP API, the metrics and the status page.

`server` accepts a request and checks its `access`. `routes` reads its body (`bodies`), asks the
daemon (`backend`), and answers with `views` or `metrics`.
"""
