"""The settings, frozen. Each field is a config key of the same name; durations are seconds.

This module imports neither YAML nor pydantic, so that `probed check URL` starts quickly.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from probed.detect import Thresholds
from probed.model import Json, Warn

ServerKind = Literal[
    "auto", "llamacpp", "ollama", "vllm", "sglang", "tgi", "llama-swap", "lmstudio", "openai"
]
Scope = Literal["system", "user"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    name: str
    url: str  # with a scheme, and without a trailing / or /v1
    server: ServerKind = "auto"
    model: str = "auto"
    api_key_env: str | None = None
    api_key_file: str | None = None
    ca_file: str | None = None

    unit: str | Mapping[str, str] | None = None
    scope: Scope = "system"
    restart_command: tuple[str, ...] = ()
    status_command: tuple[str, ...] = ()

    interval: float = 30
    retry_interval: float = 5
    timeout: float = 30
    failure_threshold: int = 3
    flaky_threshold: int = 5  # the loader's default is failure_threshold + 2
    grace: float = 600
    cooldown: float = 120
    max_restarts: int = 3
    restart_window: float = 3600
    turn_wait: float = 300
    busy_limit: float = 1800
    idle_unload: float | None = None  # the server's idle timer, where probed cannot see it; 0: none
    restart_on: frozenset[Warn] = frozenset()

    probe: Literal["auto", "chat", "embeddings"] = "auto"
    prompt: str = "Say hello in one word"
    max_tokens: int = 32
    extra_body: Json = field(default_factory=dict)
    strict: bool = False  # any run of four of one character is degenerate
    thresholds: Thresholds = field(default_factory=Thresholds)
    drift_threshold: float = 0.5
    slow_factor: float = 3.0  # `slow` is this many times below the baseline's speed
    recall_tokens: int = 0  # the long-prompt probe's length; 0: off
    json_probe: bool = False

    profile: Literal["prose", "code"] = "prose"
    keep_report_text: bool = False
    spike_window: int = 200
    spike_min_reports: int = 50
    spike_share: float = 0.15
    spike_cooldown: float = 600


@dataclass(frozen=True, slots=True, kw_only=True)
class Receiver:
    """One entry of `notify`."""

    type: Literal["gotify", "webhook", "alertmanager", "heartbeat", "apprise"]
    url: str | None = field(default=None, repr=False)  # a webhook's URL is a secret
    url_env: str | None = None
    url_file: str | None = None
    token_env: str | None = None
    token_file: str | None = None
    token_in: Literal["header", "query"] = "header"
    degenerate_reports: bool = False  # also alert on a single degenerate report
    interval: float = 60  # between heartbeats, and between resends to Alertmanager


@dataclass(frozen=True, slots=True, kw_only=True)
class Fleet:
    endpoints: tuple[str, ...]
    group: str
    max_restarting: int = 1
    lease_ttl: float = 30
    when_unreachable: Literal["hold", "restart"] = "hold"
    username: str | None = None
    password_env: str | None = None
    password_file: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None


@dataclass(frozen=True, slots=True)
class Address:
    host: str = "127.0.0.1"
    port: int = 9741


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    targets: Mapping[str, Target]
    state_dir: Path
    listen: Address = Address()
    dry_run: bool = False
    retention: float = 30 * 86400  # of incidents and history
    notify: tuple[Receiver, ...] = ()
    fleet: Fleet | None = None
