"""A probe's greeting, and the requests that may follow it.

`sequence` decides which are sent. `greeting` sends the probe itself and retries it with other
`options`. After a good greeting come known-answer `questions`, `speed` checks and `deep` probes.
Those are optional, and give way to users, unless the verdict depends on them.
"""
