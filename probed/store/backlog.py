from probed.store.memory import Backlog as Backlog  # FORWARD
