"""Each rule of the proxy's referee is broken by a proxy with one thing wrong."""

from collections import Counter
from dataclasses import replace

import pytest

from probed.proxy import continuing, decide, exchange, flow, outflow, relay
from probed.proxy.decide import Forward, Refuse, Release, Wait, Withheld
from probed.proxy.peer import Peer
from probed.reply import splice
from tests.simulation.referee import Violation
from tests.simulation.scenario import MINUTE, PROXIED
from tests.simulation.world import simulate

SEED, HOURS = 0, 0.25
SOUND = replace(
    PROXIED,
    servers=("llamacpp",),
    controls=("unit",),
    quirks=(None,),
    target_counts=(1,),
    slots=(2,),
    loads=(0.02,),
    incurable_share=0,
    endless_share=0,
    looping_share=0.3,
    runaway_share=0,
    anew_share=0,
    spares=(None,),
    chat_every_s=5,
    fault_every_s=None,
    visit_every_s=None,
    stop_every_s=None,
    restart_every_s=None,
    crash_every_s=None,
    crash_in_restart_share=0,
)
GARBAGE = replace(SOUND, faults=("garbage",), fault_every_s=MINUTE)
CUT = replace(
    SOUND,
    faults=("dead",),
    faults_at_s=(3 * MINUTE,),
    loads=(0.1,),
    chat_every_s=None,
    visit_every_s=1,
    overlapping_share=1,
    starved_share=0,
    streamed_share=1,
)
WORLDS = {
    "sound": replace(SOUND, spares=("sound",), runaway_share=0.15),
    "garbage": GARBAGE,
    "slow cure": replace(GARBAGE, faults=("dead",), loads=(0.5,)),
    "no cure": replace(GARBAGE, incurable_share=1, settings={"cooldown": 2 * MINUTE}),
    "streams in a restart": CUT,
    # The second fault cuts the continuations.
    "cut again": replace(
        CUT, faults_at_s=(100, 146), loads=(0.02,), looping_share=0, settings={"cooldown": 10}
    ),
    "starts anew": replace(CUT, anew_share=1),
    "ollama": replace(CUT, servers=("ollama",), looping_share=0),
    "floods": replace(CUT, faults=("garbage",), looping_share=0),
    "spare": replace(GARBAGE, faults=("dead", "garbage"), loads=(0.1,), spares=("sound",)),
    "poison": replace(SOUND, poison_every_s=2 * MINUTE),
}


def run(world):
    """A fault at a set time is over early."""
    return simulate(world, SEED, HOURS / 2 if world.faults_at_s else HOURS)


def deciding(kind, instead):
    """Wherever `decide` gives a `kind`, the proxy does `instead(state)` if that gives anything."""

    def wrong(target, state, now):
        decision = decide.decide(target, state, now)
        return (isinstance(decision, kind) and instead(state)) or decision

    return exchange, "decide", wrong


def sending(old, new, send=Peer.send):
    return Peer, "send", lambda peer, data, timeout_s: send(peer, data.replace(old, new), timeout_s)


def release_at_once(state):
    return isinstance(state.stage, Withheld) and Release()


def flowing(instead):
    """The proxy does `instead(stream)` with a stream's next piece, if that gives anything."""
    return relay, "flow", lambda target, stream: instead(stream) or flow.flow(target, stream)


def hold_opening(stream):
    return (
        stream.has_output
        and not (stream.opened or stream.ended)
        and stream.flowing_s < 0.2
        and Wait(0.1)
    )


def continue_again(out, delivered=outflow.Outflow.delivered, **verdict):
    out.splice = None
    return delivered(out, **verdict)


async def pass_unchecked(*_):
    return True


# By the rule that it breaks: the world, and what is wrong with the proxy.
BREAKAGES = {
    "garbage passed": ("garbage", deciding(Wait, release_at_once)),
    "held too long": ("no cure", deciding(Refuse, lambda _: Wait(MINUTE))),
    "sent too often": ("poison", (decide, "CRASHES_MAX", 99), (decide, "SENDS_MAX", 3)),
    "sound server": ("sound", deciding(Release, lambda _: Refuse(503, "it looked odd"))),
    "unanswered": ("no cure", (exchange.Exchange, "_refusal", lambda *_: ConnectionResetError())),
    "sound server slowed": ("sound", deciding(Forward, lambda state: not state.waited and Wait(1))),
    "crashed too often": ("poison", (decide, "CRASHES_MAX", 99)),
    "request changed": ("sound", sending(b"Tell me", b"Tell us")),
    "reply changed": ("sound", sending(b"sorry", b"Sorry")),
    "flood passed": ("floods", flowing(lambda _: flow.Gate.PASS)),
    "opening held": ("sound", flowing(hold_opening)),
    "runaway went on": ("sound", flowing(lambda stream: stream.runaway and flow.Gate.PASS)),
    "continued wrongly": ("starts anew", (continuing.Continuing, "_passes", pass_unchecked)),
    "continued twice": (
        "cut again",
        (decide, "CRASHES_MAX", 99),
        (outflow.Outflow, "delivered", continue_again),
    ),
    "two ids": ("streams in a restart", (splice, "_IDENTITY", ())),
    "no end": (
        "streams in a restart",
        sending(b'"finish_reason":"stop"', b'"finish_reason":  null'),
    ),
    "spare used": (
        "sound",
        deciding(Wait, lambda state: state.may_use_spare and Forward(spare=True)),
    ),
    "waited beside a spare": ("spare", (decide, "_turns_to_spare", lambda *_: False)),
}


@pytest.mark.parametrize("rule", BREAKAGES)
def test_a_broken_proxy_breaks_the_rule(rule, monkeypatch):
    world, *breakages = BREAKAGES[rule]
    for breakage in breakages:
        monkeypatch.setattr(*breakage)
    with pytest.raises(Violation) as caught:
        run(WORLDS[world])
    assert caught.value.rule == rule


def test_the_real_proxy_breaks_none_in_the_same_worlds():
    seen = sum((run(world).seen for world in WORLDS.values()), Counter())
    expected = ("sound server", "loop released", "garbage withheld", "waited", "refused")
    expected += ("comments", "crashing request refused", "flood withheld", "runaway ended")
    expected += ("continued", "continued raw", "check failed", "spared")
    assert [what for what in expected if not seen[f"proxy: {what}"]] == []


def test_a_sound_server_s_users_take_no_longer_than_without_the_proxy():
    one_slot = replace(SOUND, slots=(1,))
    direct, proxied = (simulate(replace(one_slot, proxied=on), SEED, HOURS) for on in (False, True))
    chats = min(len(direct.chats_s), len(proxied.chats_s))
    assert chats > 30
    assert sum(proxied.chats_s[:chats]) <= 1.05 * sum(direct.chats_s[:chats])


def test_a_seed_gives_the_same_history_again():
    first, again = (simulate(GARBAGE, SEED, HOURS / 2).history for _ in range(2))
    assert any("restart of" in line for line in first)
    assert first == again
