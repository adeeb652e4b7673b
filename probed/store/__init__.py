"""What probed keeps on disk: restarts, small documents, probe history, outages and incidents.

store     the interface for the daemon, and direct reads for commands
disk      the writer thread, the folder's lock, and recovery from a failing disk or a corrupt file
database  the SQLite file: its format and its tables
copies    copies of the file from before a conversion, for going back to an older release
memory    the documents, and the writes that are not yet on disk
ledger    restart attempts, their times across reboots, and their spare copy
records   converts values to and from stored text
"""

from probed.store.database import StoreError
from probed.store.store import Store, read_documents, read_incident, read_incidents, read_past

__all__ = ["Store", "StoreError", "read_documents", "read_incident", "read_incidents", "read_past"]
