"""What a world may hold. The seed chooses among these."""

from collections.abc import Mapping
from dataclasses import dataclass, field

MINUTE, HOUR, DAY = 60, 3600, 86400

WRONG = ("garbage", "flaky", "errors", "mixed")  # "mixed": 500, 500, 429, over and over
FAULTS = (*WRONG, "bare 503", "hang", "spin", "wedged", "dead", "exit", "crash_loop", "blip")
# Only for an idle server: one in use may never have room for a long probe.
LONG_GARBAGE = "garbage on long prompts"
SHORT_S = 40  # the longest of the requests that overlap; above the default `timeout`
# Of healthy servers. Each kind of server has some of them.
QUIRKS = ("batches", "broken metrics", "slow metrics", "dies on logprobs", "leaks", "thinks")
GPU_FAULTS = (
    *("lost", "needs a reset"),  # its server fails, and no restart cures that
    *("mismatch", "wedged", "Xid"),  # under sound servers
    "endless reading",  # a wedge that even the reader's deadline does not end
    *("fallback", "lasting fallback"),  # to the CPU; a restart cures only the first
    *("gone", "taken"),  # likewise, because the GPU is lost or another process has filled it
)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """The defaults are the world of the long runs. Each `_every_s` is a mean, and None is never."""

    servers: tuple[str, ...] = ("llamacpp", "openai", "ollama")
    controls: tuple[str, ...] = ("unit", "unit", "command", "container")
    fronts: tuple[str | None, ...] = (None, None, None, "proxy", "side proxy")  # see fronts.py
    # Without "thinks" and "load options", which probed does not always get right.
    quirks: tuple[str | None, ...] = (None, None, *QUIRKS)
    proxied: bool = False  # users go through `probed proxy`, whose polling is costly to simulate
    mistake: str | None = None  # in the config: "wrong port" or "wrong unit"
    server_counts: tuple[int, ...] = (1, 1, 2)
    target_counts: tuple[int, ...] = (1, 1, 2)  # on each server
    slots: tuple[int, ...] = (1, 2, 4)
    loads: tuple[float, ...] = (0.05, 0.2, 0.6, 2.5)  # as shares of `grace`
    second_graces: tuple[float, ...] = (1, 0.1)  # a second target's, likewise

    faults: tuple[str, ...] = FAULTS
    incurable_share: float = 0.15
    relapse_share: float = 0.1  # of cures: the fault is back within a few probes
    # Garbage from a model that has yet to pass is a mere loop, which then lasts for good.
    loops_before_passing: bool = False
    endless_share: float = 0.3  # of garbage faults: one reply then never ends
    overlapping_share: float = 0.1  # of visits: short requests follow each other without a gap
    overlapping_s: float = HOUR / 2
    streamed_share: float = 0.6  # of users
    looping_share: float = 0.1  # of requests through the proxy: they prompt a sound model to loop
    odd_share: float = 0.1  # of them: a sound model's reply is odd, and as many are ratings
    runaway_share: float = 0  # of them: a sound model's stream turns into one character, for good
    anew_share: float = 0.3  # of servers: asked to continue a reply, their models begin another
    spares: tuple[str | None, ...] = (None,)  # the `fallback`: "sound" or "dead"
    starved_share: float = 0.1  # of visits: a neighbour takes the processor instead
    stops: tuple[str, ...] = ("stop", "stop", "freeze", "failed stop")
    renamed_share: float = 0  # of paused targets
    called_off_share: float = 0.2  # of drills
    gpu_share: float = 0  # of machines: each server with a unit or a container has a GPU
    escalating_share: float = 0.5  # of those servers: an `escalate_unit` resets it
    gpu_faults: tuple[str, ...] = GPU_FAULTS
    gpu_faults_last_s: tuple[float, ...] = (10 * MINUTE, HOUR, 2 * HOUR)  # until an operator comes

    fault_every_s: float | None = 2 * HOUR
    faults_at_s: tuple[float, ...] = ()  # besides those
    gpu_fault_every_s: float | None = None
    gpu_faults_at_s: tuple[float, ...] = ()  # in place of those
    long_replies_at_s: tuple[float, ...] = ()  # each takes half an hour
    steady_user: bool = False  # asks once a second
    memory: str | None = None  # a container's: it has a "leak", or a "cache" that levels off
    visit_every_s: float | None = HOUR
    chat_every_s: float | None = None  # one short request, whatever else goes on
    poison_every_s: float | None = None  # a request that crashes the server, and is tried again
    stop_every_s: float | None = 12 * HOUR
    restart_every_s: float | None = 12 * HOUR  # by somebody else
    pause_every_s: float | None = 8 * HOUR
    drill_every_s: float | None = None
    reload_every_s: float | None = 8 * HOUR
    crash_every_s: float | None = 8 * HOUR
    clock_step_every_s: float | None = 8 * HOUR
    crash_in_restart_share: float = 0.1

    default_settings: bool = False
    settings: Mapping[str, float] = field(default_factory=dict)  # in place of the seed's choice


# Users go through the proxy. Much happens in an hour, and most faults can be cured at once.
PROXIED = Scenario(
    proxied=True,
    fronts=(None,),
    spares=(None, None, "sound", "dead"),
    runaway_share=0.03,
    server_counts=(1,),
    loads=(0.02, 0.05, 0.2),
    faults=(*FAULTS, "garbage", "garbage", "garbage"),
    incurable_share=0.03,
    overlapping_share=0.3,
    overlapping_s=5 * MINUTE,
    fault_every_s=8 * MINUTE,
    visit_every_s=10 * MINUTE,
    chat_every_s=20,
    stop_every_s=6 * HOUR,
    restart_every_s=4 * HOUR,
    crash_every_s=2 * HOUR,
    default_settings=True,
    settings={"cooldown": MINUTE, "max_restarts": 6},
)


def choose_settings(scenario, rng):
    """Keys of a target. Long intervals and time-outs make a day cheap."""
    if scenario.default_settings:
        return dict(scenario.settings)
    threshold = rng.choice([2, 3, 4])
    return {
        "interval": rng.choice([4, 6]) * MINUTE,
        "timeout": 2 * MINUTE,
        "retry_interval": rng.choice([20, 45]),
        "failure_threshold": threshold,
        "flaky_threshold": threshold + 2,
        "grace": rng.choice([5, 10]) * MINUTE,
        "cooldown": rng.choice([2, 15]) * MINUTE,
        "max_restarts": rng.choice([2, 3]),
        "restart_window": rng.choice([1, 3]) * HOUR,
        "turn_wait": rng.choice([5, 10]) * MINUTE,
        **scenario.settings,
    }
