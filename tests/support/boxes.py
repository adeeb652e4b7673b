"""What another box answers."""

import json
import time

from probed.model.status import Snapshot
from probed.web import views


def status_of(*targets, host="gpu2", trusted=False):
    """Its `/status`."""
    by_name = {each.name: each for each in targets}
    snapshot = Snapshot(at=time.time(), targets=by_name, host=host, instance=host)
    shown = {name: views.target(each, trusted) for name, each in by_name.items()}
    return json.loads(json.dumps(views.overview(snapshot, trusted) | {"targets": shown}))
