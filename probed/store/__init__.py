"""What probed remembers: the restart ledger, small documents, history, outages and incidents.

store      what the daemon calls; answers from memory
writer     the one thread that touches the disk
disk       what that thread does, also when the disk fails
backlog    what is not yet written
database   the SQLite file: its format and its tables
past       the tables of outages and days
salvage    a corrupt file set aside
folder     the state folder and its lock
ledger     attempts, and their times across reboots
moments    other times across reboots, such as the end of a pause
spare      the ledger's copy in systemd's runtime folder
documents  small JSON documents
records    incidents and JSON as text
offline    incidents and outages for the CLI while no daemon runs
"""

from probed.store.folder import StoreError
from probed.store.offline import read_incident, read_incidents
from probed.store.store import Store

__all__ = ["Store", "StoreError", "read_incident", "read_incidents"]
