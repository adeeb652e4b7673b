from probed.store.store import read_documents as read_documents  # FORWARD
from probed.store.store import read_past as read_past  # FORWARD
