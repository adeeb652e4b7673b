"""What the proxy has reported of one target's requests."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import TypeVar

from probed.activity.proxy_protocol import (
    MODELS_MAX,
    UNNAMED,
    ModelTraffic,
    ProxiedReply,
    TrafficUpdate,
    model_key,
)
from probed.activity.samples import Relayed
from probed.model import Json
from probed.model.causes import Cause
from probed.text import quote

STALE_S = 3.0  # the proxy sends an update at least once a second
LOAD_FAILURE_S = 3600.0  # how long a failed load is shown, unless the model loads first

_NEVER = (-inf, -inf)
_BROKEN_OFF = {Cause.SERVER_ERROR, Cause.BAD_BODY}

V = TypeVar("V")


@dataclass(frozen=True, slots=True)
class _ServerError:
    at: float
    out_of_memory: bool
    unloaded: bool = False  # a later survey did not find the model loaded


class ProxiedTraffic:
    """Methods take the server's own names of models. Without a proxy, they report no traffic."""

    def __init__(self, options: Mapping[str, Json] | None = None) -> None:
        self.options = dict(options or {})  # the load options that each model's users last sent
        self.by_model = False  # whether a request's `model` chooses among several
        self.updated_at = -inf
        self.waiting = 0  # requests and replies that the proxy holds
        self._open: Mapping[str, ModelTraffic] = {}
        self._outputs: dict[str, int] = {}
        self._ended: dict[str, bool] = {}  # since the last survey: did it end on a sound reply?
        # By model: the latest sound reply and the latest varied one, unless a bad one followed.
        self._sound_at: dict[str, tuple[float, float]] = {}
        self._errors: dict[str, _ServerError] = {}
        self._broken_off: dict[str, bool] = {}  # the latest reply was, since the last probe
        # Users can put any words in `model`, so only these keys may be shown or stored.
        self._listed: set[str] | None = None  # None until the server has been asked

    def receive(self, update: TrafficUpdate, now: float) -> None:
        self.updated_at, self._open, self.waiting = now, update.models, update.waiting
        for key, traffic in update.models.items():
            _put(self._outputs, key, self._outputs.get(key, 0) + traffic.outputs)
        for reply in update.replies:
            self._note(reply, now)

    def connected(self, now: float) -> bool:
        return now - self.updated_at < STALE_S

    def turns(self, now: float) -> int:
        return sum(each.turns for each in self._current(now).values())

    def has_users(self, now: float) -> bool:
        """Whether any request is at the server, or is held for it."""
        return self.connected(now) and bool(self.waiting or self.turns(now))

    def sound_ages_s(self, model: str, now: float) -> tuple[float, float]:
        """The ages of its last sound reply and its last varied one. Infinite after a bad one."""
        times = (self._sound_at[key] for key in self._keys(self._sound_at, [model]))
        sound_at, varied_at = max(times, default=_NEVER)
        return now - sound_at, now - varied_at

    def traffic(self, models: Collection[str], now: float) -> list[ModelTraffic]:
        """The open requests for these models, or for all if none is given."""
        return [self._open[key] for key in self._keys(self._current(now), models)]

    def relayed(self, models: Collection[str], now: float) -> Relayed | None:
        if not self.connected(now):
            return None
        traffic = self.traffic(models, now)
        return Relayed(
            outputs=sum(self._outputs[key] for key in self._keys(self._outputs, models)),
            turns=sum(each.turns for each in traffic),
        )

    def take_used(self, loaded: Collection[str], now: float) -> dict[str, bool]:
        """Which of the `loaded` models were used since the last call, and if their reply was sound.

        A model that got a server error and is not among them has failed to load.
        """
        busy = {key: False for key, each in self._current(now).items() if each.turns}
        used, self._ended = busy | self._ended, {}
        keys = set(map(model_key, loaded))
        self._errors = {
            key: replace(error, unloaded=True)
            for key, error in self._errors.items()
            if key not in keys and now - error.at < LOAD_FAILURE_S
        }
        return {
            name: all(used[key] for key in own)
            for name in loaded
            if (own := self._keys(used, [name]))
        }

    def take_broken_off(self, model: str) -> bool:
        """Whether a user's latest reply since the last call ended as it does when a runner dies."""
        taken = [self._broken_off.pop(key) for key in self._keys(self._broken_off, [model])]
        return any(taken)

    def among(self, model: str, keys: Iterable[str]) -> bool:
        """Whether one of the proxy's `keys` stands for this model."""
        return bool(self._keys(keys, [model]))

    def load_options(self, model: str, now: float) -> Json | None:
        """The options that the model will be loaded with when a probe sent now is served."""
        key = model_key(model)
        newest = self._current(now).get(key, ModelTraffic()).load_options
        return self.options.get(key) if newest is None else newest

    def forget_options(self, model: str) -> None:
        """For a model that somebody has loaded without going through the proxy."""
        self.options.pop(model_key(model), None)

    def has_unknown(self, names: Iterable[str]) -> bool:
        """Whether users have named a model that is not among `names`, and was not looked up."""
        failed = {key for key, error in self._errors.items() if not error.unloaded}
        known = {*(self._listed or ()), *map(model_key, names)}
        return not {*failed, *self.options} <= known

    def note_listed(self, names: Iterable[str]) -> None:
        """Take names that the server lists, and forget the options of all that it never did."""
        earlier = (self._listed or set()) & {*self._errors, *self.options}
        self._listed = earlier | set(map(model_key, names))
        self.options = self.listed_options() or {}

    def listed_options(self) -> dict[str, Json] | None:
        """The load options that may be stored. None while that is unknown."""
        if self._listed is None:
            return None
        return {key: options for key, options in self.options.items() if key in self._listed}

    def load_failures(self) -> str:
        """The text of the `load_failed` warning, or ""."""
        failures = (
            f"a user's request for {quote(key) if key in (self._listed or ()) else 'a model'} "
            "got a server error"
            f"{' about memory' * error.out_of_memory}, and that model is not loaded"
            for key, error in list(self._errors.items())[-3:]
            if error.unloaded
        )
        return "; ".join(dict.fromkeys(failures))

    def _current(self, now: float) -> Mapping[str, ModelTraffic]:
        return self._open if self.connected(now) else {}

    def _note(self, reply: ProxiedReply, now: float) -> None:
        key = reply.model
        _put(self._broken_off, key, reply.cause in _BROKEN_OFF)
        # A reply that is only odd, or was not judged, neither speaks for the server nor against.
        sound = reply.sound or (reply.cause is None and self._ended.get(key, False))
        if reply.load_options is not None or reply.sound:
            _put(self._ended, key, sound)
            self._errors.pop(key, None)
        elif key in self._ended:
            self._ended[key] = sound
        if reply.sound:
            varied_at = now if reply.varied else self._sound_at.get(key, _NEVER)[1]
            _put(self._sound_at, key, (now, varied_at))
        elif reply.cause:
            for each in self._keys(self._sound_at, [key] if key else []):
                del self._sound_at[each]
        if reply.cause is Cause.SERVER_ERROR and self.by_model and key != UNNAMED:
            known = key in self._errors and self._errors[key].unloaded
            _put(self._errors, key, _ServerError(now, reply.out_of_memory, known))
        options = reply.load_options
        if options is not None and self.by_model and options != self.options.get(key):
            _put(self.options, key, options)

    def _keys(self, known: Iterable[str], models: Collection[str]) -> list[str]:
        wanted = {UNNAMED, *map(model_key, models)}
        return [key for key in known if key in wanted or not (self.by_model and models)]


def _put(table: dict[str, V], key: str, value: V) -> None:
    """Add to a bounded table. Users choose the keys, so the oldest goes when it is full."""
    table.pop(key, None)
    table[key] = value
    if len(table) > MODELS_MAX + 1:
        del table[next(iter(table))]
