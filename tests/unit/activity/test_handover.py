"""Two proxies around a restart, as the daemon is to see them."""

from dataclasses import replace

from probed.activity.handover import DRAINING_MAX, Handover, without_rechecks
from probed.activity.proxied import STALE_S
from probed.activity.proxy_protocol import (
    AdmissionUpdate,
    ModelTraffic,
    ProxiedReply,
    TrafficUpdate,
)

REPLY = ProxiedReply(model="m")


def update(instance, replies=(), **traffic):
    return TrafficUpdate(
        instance=instance,
        url="http://llm.invalid",
        models={"m": ModelTraffic(**traffic)} if traffic else {},
        replies=replies,
        draining=instance.startswith("old"),
    )


def test_one_proxy_is_heard_as_it_is_even_while_it_drains():
    handover = Handover()
    for now, instance in [(0, "crashed"), (1, "new"), (9, "old"), (10, "old")]:
        alone = update(instance, (REPLY,), turns=1, outputs=2, recheck=3)
        assert handover.merge(alone, now) == alone


def test_the_old_proxys_turn_is_never_out_of_sight_and_its_rechecks_are_not_heard():
    handover = Handover()
    handover.merge(update("old", turns=1, outputs=9, served_s=50, recheck=70), 0)
    assert handover.merge(update("new"), 1) == update("new", turns=1, served_s=50)
    assert handover.merge(update("old", turns=1, served_s=52, recheck=71), 2) is None
    both = handover.merge(update("new", turns=2, served_s=1, recheck=1), 2)
    assert both == update("new", turns=3, served_s=52, recheck=1)


def test_what_has_ended_is_counted_once():
    handover = Handover()
    handover.merge(update("new"), 0)
    for _ in range(2):
        handover.merge(update("old", (REPLY,), turns=1, outputs=5), 1)
    assert handover.merge(update("new"), 1) == update("new", (REPLY, REPLY), turns=1, outputs=10)
    assert handover.merge(update("new"), 2) == update("new", turns=1)
    assert handover.merge(update("new"), 1 + STALE_S) == update("new")


def test_a_repeated_or_late_update_adds_only_what_is_new():
    handover, replies = Handover(), tuple(ProxiedReply(model=str(n)) for n in range(9))

    def new_part(instance, first, end):
        sent = update(instance, replies[first:end])
        sent = replace(sent, bad_replies=end - first, counted_before=(first, first))
        new = handover.without_repeats(sent)
        assert new.bad_replies == len(new.replies)
        return new.replies

    assert new_part("one", 2, 4) == replies[2:4]  # an earlier daemon had the first two
    assert new_part("one", 2, 5) == replies[4:5]
    assert new_part("one", 2, 3) == ()
    assert new_part("one", 4, 6) == replies[5:6]
    assert new_part("one", 8, 9) == replies[8:9]
    assert new_part("another", 0, 2) == replies[0:2]


def test_old_proxies_are_bounded():
    handover = Handover()
    handover.merge(update("new"), 0)
    for n in range(3 * DRAINING_MAX):
        handover.merge(update(f"old{n}", turns=1), 0)
    assert handover.merge(update("new"), 0) == update("new", turns=DRAINING_MAX)


def test_an_old_proxy_awaits_no_probe():
    answer = without_rechecks(AdmissionUpdate(shield=True, checked=1), update("old", recheck=70))
    assert answer == AdmissionUpdate(shield=True, checked=70)
