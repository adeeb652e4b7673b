"""Alerts.

`notifier` receives each change of status. `rules` decides which alerts open or close, `wording`
writes them, `outbox` stores and retries them, and `channels` sends them.
"""

from probed.notify.notifier import Notifier, check_receiver

__all__ = ["Notifier", "check_receiver"]
