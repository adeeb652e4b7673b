"""The settings, frozen. Each field is a config key of the same name; durations are seconds.

A field's type, and the `Form` and `Bounds` in its annotation, tell the loader how to check it.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

from probed.detect import Thresholds
from probed.model import Json
from probed.model.probes import Warn
from probed.model.units import Scope

ServerKind = Literal[
    "auto",
    "llamacpp",
    "ollama",
    "vllm",
    "sglang",
    "tgi",
    "llama-swap",
    "lmstudio",
    "openai",
    "llama-cpp-python",
    "lemonade",
    "localai",
    "koboldcpp",
    "lmdeploy",
    "tabbyapi",
    "transformers",
    "tei",
    "infinity",
]


class Form(Enum):
    """How a value is written, where its type does not say. `values.read_form` parses each."""

    ADDRESS = auto()
    COMMAND = auto()
    CONTAINER = auto()
    DURATION = auto()
    ENDPOINTS = auto()
    GLOBS = auto()
    JSON = auto()
    LINE = auto()
    NAME = auto()
    ORIGIN = auto()
    PATH = auto()
    PEERS = auto()
    PROXY = auto()
    SERVER_URL = auto()
    SERVICE = auto()
    SHARE = auto()
    SOCKET = auto()
    TEXT = auto()
    UNIT = auto()
    VARIABLE = auto()
    WARNINGS = auto()


@dataclass(frozen=True, slots=True)
class Bounds:
    """The range of a number. `above` is exclusive; `least` and `most` are inclusive."""

    above: float | None = None
    least: float | None = None
    most: float | None = None


Wait = Annotated[float, Form.DURATION]  # may be 0
Period = Annotated[float, Form.DURATION, Bounds(above=0)]
Count = Annotated[int, Bounds(least=1, most=1_000_000)]
Variable = Annotated[str | None, Form.VARIABLE]
File = Annotated[str | None, Form.PATH]
Command = Annotated[tuple[str, ...], Form.COMMAND]


@dataclass(frozen=True, slots=True)
class Address:
    host: str = "127.0.0.1"
    port: int = 9741

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        """The URL for reaching this listener locally. A wildcard address becomes loopback."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{Address(host, self.port)}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    name: str
    url: Annotated[str, Form.SERVER_URL]  # with a scheme, and without a trailing / or /v1
    server: ServerKind = "auto"
    model: Annotated[str, Form.LINE] = "auto"
    skip_models: Annotated[tuple[str, ...], Form.GLOBS] = ()
    api_key_env: Variable = None
    api_key_file: File = None
    ca_file: File = None

    unit: Annotated[str | Mapping[str, str] | None, Form.UNIT] = None
    scope: Scope = "system"
    container: Annotated[str | None, Form.CONTAINER] = None
    container_socket: Annotated[str | None, Form.SOCKET] = None  # a path, without unix://
    restart_command: Command = ()
    status_command: Command = ()
    escalate_unit: Annotated[str | None, Form.SERVICE] = None

    interval: Period = 30
    retry_interval: Period = 5
    timeout: Period = 30
    failure_threshold: Count = 3
    # the loader's default is failure_threshold + 2
    flaky_threshold: Annotated[int, Bounds(least=1, most=20)] = 5
    grace: Wait = 600
    cooldown: Wait = 120
    max_restarts: Annotated[int, Bounds(least=1, most=1000)] = 3
    restart_window: Period = 3600
    turn_wait: Wait = 300
    busy_limit: Wait = 1800
    max_verdict_age: Period = 300
    # the server's idle timer, where probed cannot see it; 0: none
    idle_unload: Annotated[float | None, Form.DURATION] = None
    restart_on: Annotated[frozenset[Warn], Form.WARNINGS] = frozenset()

    probe: Literal["auto", "chat", "embeddings", "rerank"] = "auto"
    prompt: Annotated[str, Form.TEXT] = "Say hello in one word"
    max_tokens: Count = 32
    extra_body: Annotated[Json, Form.JSON] = field(default_factory=dict)
    strict: bool = False  # any run of four of one character is degenerate
    thresholds: Thresholds = field(default_factory=Thresholds)
    drift_threshold: Annotated[float, Bounds(above=0)] = 0.5
    # `slow` is this many times below the baseline's speed
    slow_factor: Annotated[float, Bounds(above=1)] = 3.0
    # the long-prompt probe's length; unset: a modest one; 0: off
    recall_tokens: Annotated[int | None, Bounds(least=0, most=1_000_000)] = None
    json_probe: bool = False
    tool_probe: bool | None = None  # unset: once the proxy has seen a sound tool call
    deep_interval: Wait = 3600
    # 0 switches either of these two off
    parallel_probes: Annotated[int, Bounds(least=0, most=64)] = 0
    long_reply_tokens: Annotated[int, Bounds(least=0, most=8192)] = 0

    keep_loaded: bool = False
    require_gpu: bool = False
    min_tokens_per_s: Annotated[float, Bounds(least=0)] = 0

    proxy: Annotated[Address | None, Form.PROXY] = None
    proxy_wait: Wait = 120
    fallback: Annotated[str | None, Form.ORIGIN] = None  # the spare server; unused without `proxy`
    end_loops: bool = False

    profile: Literal["prose", "code"] = "prose"
    keep_report_text: bool = False
    spike_window: Annotated[int, Bounds(least=1, most=10_000)] = 200
    spike_min_reports: Count = 50
    spike_share: Annotated[float, Form.SHARE, Bounds(above=0, most=1)] = 0.15
    spike_cooldown: Wait = 600

    def skips(self, model: str) -> bool:
        return bool(self.skip_models) and matches_any(model, self.skip_models)


PROXY_KEYS = ("fallback", "end_loops")  # these promise what only the proxy can do


def matches_any(model: str, globs: Iterable[str]) -> bool:
    """Whether a pattern fits a model's name. Case is ignored, and so is Ollama's `:latest`."""
    name = model.lower()
    names = {name, name.removesuffix(":latest"), name if ":" in name else f"{name}:latest"}
    return any(
        glob.lower() in names or any(fnmatchcase(each, glob.lower()) for each in names)
        for glob in globs
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class Receiver:
    """One entry of `notify`."""

    type: Literal["gotify", "webhook", "alertmanager", "heartbeat", "apprise"]
    url: str | None = field(default=None, repr=False)  # a webhook's URL is a secret
    url_env: Variable = None
    url_file: File = None
    token_env: Variable = None
    token_file: File = None
    token_in: Literal["header", "query"] = "header"
    degenerate_reports: bool = False  # also alert on a single degenerate report
    interval: Period = 60  # between heartbeats, and between resends to Alertmanager


@dataclass(frozen=True, slots=True, kw_only=True)
class Fleet:
    endpoints: Annotated[tuple[str, ...], Form.ENDPOINTS]
    group: Annotated[str, Form.NAME]
    max_restarting: Count = 1
    lease_ttl: Period = 30
    when_unreachable: Literal["auto", "hold", "restart"] = "auto"
    username: Annotated[str | None, Form.LINE] = None
    password_env: Variable = None
    password_file: File = None
    ca_file: File = None
    cert_file: File = None
    key_file: File = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    targets: Mapping[str, Target]
    state_dir: Annotated[Path, Form.PATH]
    listen: Annotated[Address, Form.ADDRESS] = Address()
    dry_run: bool = False
    retention: Period = 30 * 86400  # of incidents and history
    notify: tuple[Receiver, ...] = ()
    fleet: Fleet | None = None
    peers: Annotated[tuple[str, ...], Form.PEERS] = ()  # other probeds' URLs


FIXED_AT_START = ("listen", "state_dir", "retention", "fleet")  # a reload does not apply these


def start_digest(settings: Settings) -> str:
    """Differs between two configs if going from one to the other takes a restart.

    Anybody may see it: these settings name secrets, but hold none.
    """
    fixed = [getattr(settings, key) for key in FIXED_AT_START]
    return hashlib.sha256(repr(fixed).encode()).hexdigest()[:16]
