"""What the proxy has told of one target's traffic. No I/O but the store's."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from probed.activity.proxy_protocol import (
    MODELS_MAX,
    UNNAMED,
    ModelTraffic,
    ProxiedReply,
    TrafficUpdate,
    model_key,
)
from probed.activity.signs import Relayed
from probed.config import Target
from probed.model import Json
from probed.model.causes import Cause
from probed.probe.learned import DocumentStore
from probed.text import digest, quote

HEARD_S = 3.0  # the proxy speaks at least once a second
LOAD_FAILURE_S = 3600.0  # for which one is told, unless the model loads first
_KIND = "load_options"

V = TypeVar("V")


@dataclass(frozen=True, slots=True)
class _ServerError:
    at: float
    out_of_memory: bool
    unloaded: bool = False  # a later look did not find the model loaded


class ProxiedTraffic:
    """Methods take the server's own names of models. Without a proxy, they tell of nothing."""

    def __init__(self, target: Target, store: DocumentStore | None) -> None:
        self.by_model = False  # whether a request's `model` chooses among several
        self.heard_at = float("-inf")
        self._store, self._name, self._url = store, target.name, digest(target.url)
        self._open: Mapping[str, ModelTraffic] = {}
        self._outputs: dict[str, int] = {}
        self._ended: dict[str, bool] = {}  # since the last look: whether the latest was sound
        self._errors: dict[str, _ServerError] = {}
        stored = (store.get(_KIND, target.name) if store else None) or {}
        self._options: dict[str, Json] = stored["models"] if stored.get("url") == self._url else {}

    def hear(self, news: TrafficUpdate, now: float) -> None:
        self.heard_at, self._open = now, news.models
        for key, traffic in news.models.items():
            _put(self._outputs, key, self._outputs.get(key, 0) + traffic.outputs)
        for reply in news.replies:
            self._note(reply, now)

    def live(self, now: float) -> bool:
        return now - self.heard_at < HEARD_S

    def turns(self, now: float) -> int:
        return sum(each.turns for each in self.traffic((), now))

    def traffic(self, models: Collection[str], now: float) -> list[ModelTraffic]:
        """For these models, or with none for all."""
        return [self._open[key] for key in self._keys(self._current(now), models)]

    def relayed(self, models: Collection[str], now: float) -> Relayed | None:
        if not self.live(now):
            return None
        traffic = self.traffic(models, now)
        return Relayed(
            outputs=sum(self._outputs[key] for key in self._keys(self._outputs, models)),
            turns=sum(each.turns for each in traffic),
            streams=sum(each.streams for each in traffic),
            streams_begun=sum(each.streams_begun for each in traffic),
        )

    def look(self, held: Collection[str], now: float) -> dict[str, bool]:
        """Of the models that the server holds, those used since the last look.

        True: and the latest reply was sound.
        """
        busy = {key: False for key, each in self._current(now).items() if each.turns}
        used, self._ended = busy | self._ended, {}
        keys = set(map(model_key, held))
        self._errors = {
            key: _ServerError(error.at, error.out_of_memory, unloaded=True)
            for key, error in self._errors.items()
            if key not in keys and now - error.at < LOAD_FAILURE_S
        }
        return {
            name: all(used[key] for key in own)
            for name in held
            if (own := self._keys(used, [name]))
        }

    def among(self, model: str, keys: Iterable[str]) -> bool:
        return bool(self._keys(keys, [model]))

    def load_options(self, model: str, now: float) -> Json | None:
        """Those that the model will have when a probe sent now is served."""
        key = model_key(model)
        newest = self._current(now).get(key, ModelTraffic()).load_options
        return self._options.get(key) if newest is None else newest

    def forget_options(self, model: str) -> None:
        """Somebody has loaded it past the proxy."""
        if self._options.pop(model_key(model), None) is not None:
            self._save()

    def load_failures(self) -> str:
        """The `load_failed` warning, or ""."""
        return "; ".join(
            f"a user's request for {quote(key)} got a server error"
            f"{' about memory' * error.out_of_memory}, and that model is not loaded"
            for key, error in list(self._errors.items())[-3:]
            if error.unloaded
        )

    def _current(self, now: float) -> Mapping[str, ModelTraffic]:
        return self._open if self.live(now) else {}

    def _note(self, reply: ProxiedReply, now: float) -> None:
        key = reply.model
        if reply.load_options is not None or reply.sound:
            _put(self._ended, key, reply.sound)
            self._errors.pop(key, None)
        elif key in self._ended:
            self._ended[key] = False
        if reply.cause is Cause.SERVER_ERROR and self.by_model and key != UNNAMED:
            known = key in self._errors and self._errors[key].unloaded
            _put(self._errors, key, _ServerError(now, reply.out_of_memory, known))
        options = reply.load_options
        if options is not None and self.by_model and options != self._options.get(key):
            _put(self._options, key, options)
            self._save()

    def _keys(self, known: Iterable[str], models: Collection[str]) -> list[str]:
        wanted = {UNNAMED, *map(model_key, models)}
        return [key for key in known if key in wanted or not (self.by_model and models)]

    def _save(self) -> None:
        if self._store:
            self._store.put(_KIND, self._name, {"url": self._url, "models": dict(self._options)})


def _put(table: dict[str, V], key: str, value: V) -> None:
    """Users choose the keys, so the stalest goes when the table is full."""
    table.pop(key, None)
    table[key] = value
    if len(table) > MODELS_MAX + 1:
        del table[next(iter(table))]
