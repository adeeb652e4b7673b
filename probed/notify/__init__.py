"""Alerts. `rules` says when, `wording` says what, `channels` says how, and `outbox` persists."""

from probed.notify.notifier import Notifier, check_receiver

__all__ = ["Notifier", "check_receiver"]
