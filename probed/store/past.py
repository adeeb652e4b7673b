from probed.store.database import read_summary as read_summary  # FORWARD
