"""After a restart, the old proxy drains its open requests beside the new one.

One of them leads: the one that takes clients, if there is one. The others' traffic is added to
its updates, so the rest of the daemon sees a single proxy, with one numbering of rechecks.
"""

from dataclasses import replace
from math import inf

from probed.activity.proxied import STALE_S
from probed.activity.proxy_protocol import AdmissionUpdate, ModelTraffic, TrafficUpdate

DRAINING_MAX = 16  # old proxies that are heard at once
REPLIES_MAX = 400  # of each, kept until the leader's next update


class Handover:
    """The proxies in front of one target."""

    def __init__(self) -> None:
        self._leader, self._led_at = "", -inf
        self._draining: dict[str, tuple[TrafficUpdate, float]] = {}  # by instance, with its time
        self._counted: dict[str, tuple[int, int]] = {}  # by instance, the longest unheard first

    def without_repeats(self, update: TrafficUpdate) -> TrafficUpdate:
        """A proxy sends its replies until it gets an answer, and an answer can be lost or late."""
        if update.counted_before is None:
            return update
        replies_before, bad_before = update.counted_before
        replies, bad = self._counted.pop(update.instance, (0, 0))
        self._counted[update.instance] = (
            max(replies, replies_before + len(update.replies)),
            max(bad, bad_before + update.bad_replies),
        )
        if len(self._counted) > DRAINING_MAX + 1:
            del self._counted[next(iter(self._counted))]
        return replace(
            update,
            replies=update.replies[max(replies - replies_before, 0) :],
            bad_replies=max(update.bad_replies - max(bad - bad_before, 0), 0),
        )

    def merge(self, update: TrafficUpdate, now: float) -> TrafficUpdate | None:
        """The update with the other proxies' traffic in it. None: it is kept for the leader's."""
        instance = update.instance
        if earlier := self._draining.pop(instance, None):
            update = _add(update, _ended_part(earlier[0]))
        if update.draining and instance != self._leader and now - self._led_at < STALE_S:
            self._keep(update, now)
            return None
        self._leader, self._led_at = instance, now
        merged = self._add_draining(update, now)
        if update.draining:
            self._keep(_open_part(update), now)  # for the first update of its successor
        return merged

    def _keep(self, update: TrafficUpdate, now: float) -> None:
        bounded = replace(update, replies=update.replies[-REPLIES_MAX:])
        self._draining[update.instance] = bounded, now
        if len(self._draining) > DRAINING_MAX:
            del self._draining[next(iter(self._draining))]

    def _add_draining(self, update: TrafficUpdate, now: float) -> TrafficUpdate:
        for instance, (old, at) in list(self._draining.items()):
            if now - at < STALE_S:
                update = _add(update, old)
                self._draining[instance] = _open_part(old), at
            else:
                update = _add(update, _ended_part(old))
                del self._draining[instance]
        return update


def without_rechecks(admission: AdmissionUpdate, update: TrafficUpdate) -> AdmissionUpdate:
    """The answer to a proxy that does not lead. No probe is sent for it, so it awaits none."""
    latest = max((each.recheck for each in update.models.values()), default=0)
    return replace(admission, checked=latest, deferred=False)


def _open_part(update: TrafficUpdate) -> TrafficUpdate:
    """What holds until the proxy says otherwise."""
    models = {name: replace(each, outputs=0) for name, each in update.models.items()}
    return replace(update, models=models, replies=(), bad_replies=0)


def _ended_part(update: TrafficUpdate) -> TrafficUpdate:
    """What is to be counted once."""
    models = {n: ModelTraffic(outputs=m.outputs) for n, m in update.models.items() if m.outputs}
    return replace(update, models=models, waiting=0)


def _add(update: TrafficUpdate, old: TrafficUpdate) -> TrafficUpdate:
    models = dict(update.models)
    for name, traffic in old.models.items():
        models[name] = _add_model(models.get(name, ModelTraffic()), traffic)
    return replace(
        update,
        models=models,
        replies=(*old.replies, *update.replies),
        waiting=update.waiting + old.waiting,
        bad_replies=update.bad_replies + old.bad_replies,
    )


def _add_model(new: ModelTraffic, old: ModelTraffic) -> ModelTraffic:
    return replace(
        new,
        turns=new.turns + old.turns,
        outputs=new.outputs + old.outputs,
        served_s=_oldest(new.served_s, old.served_s),
        unseen_s=_oldest(new.unseen_s, old.unseen_s),
        load_options=old.load_options if new.load_options is None else new.load_options,
    )


def _oldest(*ages_s: float | None) -> float | None:
    return max((age_s for age_s in ages_s if age_s is not None), default=None)
