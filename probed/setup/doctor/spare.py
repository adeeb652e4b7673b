"""Check that a target's spare could stand in. It loads no model there."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from probed.activity.proxy_protocol import SPARE_HEADER, model_key
from probed.config import SecretError, Target, read_secret
from probed.config.values import url_address
from probed.control import port_owner
from probed.control.port_owner import Listener
from probed.host.scanner import port_command_lines
from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.model.probes import ProbeResult
from probed.probe.once import check_once, was_busy
from probed.reply.fields import mapping
from probed.servers.adapter import name_list
from probed.servers.recognise import connect
from probed.setup import proxy
from probed.setup.discover import is_dormant
from probed.setup.doctor.checks import Diagnosis, Grade
from probed.text import duration, quote
from probed.transport import Transport

_NOT_A_SERVER = "point `fallback` at a model server or at probed's proxy, not at its status page"
_FIXES = {
    Cause.REFUSED: "start it, make it listen where this machine reaches it, or correct `fallback`",
    Cause.TIMEOUT: "check the spare and any firewall on the way, or correct `fallback`",
    Cause.DNS: "correct the host in `fallback`",
    Cause.TLS: "correct the scheme in `fallback`, or add its certificate's authority to `ca_file`",
    Cause.NOT_A_MODEL_SERVER: _NOT_A_SERVER,
    Cause.NOT_FOUND: _NOT_A_SERVER,
    Cause.AUTH: "make the spare take the same keys as this server, since users' own go there",
    Cause.BAD_REQUEST: "make the spare take the same requests as this server; see its log",
}
_CHECKS_NAMES = {"vllm", "lmdeploy"}  # other servers of one model may answer to any name


@dataclass(frozen=True, slots=True)
class Stock:
    """The models that a server has, loaded or not."""

    kind: str
    names: tuple[str, ...]
    on_demand: bool = False  # a request loads the model that it names
    can_ask: bool = True  # probed can tell which of them a request would not load

    @property
    def any_name(self) -> bool:
        return len(self.names) == 1 and not (self.on_demand or self.kind in _CHECKS_NAMES)


async def check_spare(
    target: Target, server: Listener | None, status: Json, transport: Transport, *, ask: bool
) -> list[Diagnosis]:
    """`server` listens at `url`. Without `ask`, no request is sent to it, as one would start it."""
    if not (target.proxy and (url := target.fallback)):
        return []
    listener = await asyncio.to_thread(port_owner.owner, url)
    at_proxy = listener and proxy.clash(proxy.bound(listener), target.proxy)
    if at_proxy or (listener and server and listener.inode == server.inode):
        detail = f"{url} leads back to this target's own {'proxy' if at_proxy else 'server'}"
        return [Diagnosis("spare", Grade.FAIL, detail, "name another server in `fallback`")]
    if listener and await is_dormant(listener):
        return [Diagnosis("spare", Grade.OK, f"{url} was not asked, as that would start it")]
    own = None
    with suppress(Fault):  # which the server's own check has told of
        own = await _stock(target, transport) if ask else None
    async with Transport(headers={SPARE_HEADER: "1"}) as to_spare:
        spare = _as_target(target, url)
        try:
            stock = await _stock(spare, to_spare)
        except Fault as fault:
            return [_failed(spare, url, fault.cause, fault.detail)]
        results = [*_reached(url, own, stock), _models(target, own, stock)]
        if not stock.can_ask:
            detail = "no reply was asked for, as that might load a model there"
            return [*results, Diagnosis("spare", Grade.OK, detail)]
        spare = replace(spare, skip_models=_unrelated(target, own, stock))
        _, probes = await check_once(spare, to_spare, status, None, port_command_lines)
        return results + [_reply(spare, model, result) for model, result in probes.items()]


def _as_target(target: Target, url: str) -> Target:
    """The spare, with the target's key and greeting, and nothing that is expected of that box."""
    # Ollama would reload a model for another context size, and `keep_alive` could unload one.
    body = {key: value for key, value in target.extra_body.items() if key != "keep_alive"}
    if options := mapping(body.get("options")):
        body["options"] = {key: value for key, value in options.items() if key != "num_ctx"}
    return Target(
        name=target.name,
        url=url,
        api_key_env=target.api_key_env,
        api_key_file=target.api_key_file,
        ca_file=target.ca_file,
        timeout=target.timeout,
        probe=target.probe,
        prompt=target.prompt,
        max_tokens=target.max_tokens,
        extra_body=body,
        thresholds=target.thresholds,
        deep_interval=0,
    )


async def _stock(target: Target, transport: Transport) -> Stock:
    """Raises Fault."""
    target = replace(target, model="auto", skip_models=())
    server = await connect(target, transport, target.timeout)
    try:
        held = [model.name for model in (await server.survey(target.timeout)).models]
    except Fault as fault:
        if fault.setting != "model":
            raise
        return Stock(server.kind, tuple(await server.installed(target.timeout)), can_ask=False)
    listed = await server.installed(target.timeout) if server.on_demand else []
    return Stock(server.kind, tuple(listed or held), server.on_demand)


def _reached(url: str, own: Stock | None, spare: Stock) -> Iterator[Diagnosis]:
    host = url_address(url).host
    plain = url.startswith("http:") and not proxy.is_loopback(host)
    note = "; users' requests and keys go there unencrypted" if plain else ""
    yield Diagnosis("spare", Grade.OK, f"{url} answers as {spare.kind}{note}")
    if own and own.kind == "ollama" != spare.kind:
        detail = "it is not Ollama, so it may not serve clients of /api/chat and /api/generate"
        yield Diagnosis("spare", Grade.WARN, detail, "run Ollama there, or have clients use /v1")
    if host.removesuffix(".").endswith(".local"):
        detail = f"the installed proxy cannot ask Avahi, so it may not resolve {host}"
        yield Diagnosis("spare", Grade.WARN, detail, "put its IP address or DNS name in `fallback`")


def _models(target: Target, own: Stock | None, spare: Stock) -> Diagnosis:
    wanted = own.names if own else () if target.model == "auto" else (target.model,)
    if not wanted:
        return Diagnosis("spare", Grade.OK, "its models were not compared: this server named none")
    has = set(map(_plain_name, spare.names))
    missing = [name for name in wanted if _plain_name(name) not in has]
    if not missing:
        return Diagnosis("spare", Grade.OK, f"it has {name_list(wanted)}")
    if len(wanted) == 1 and spare.names and (spare.any_name or (own and own.any_name)):
        detail = f"this server has {name_list(wanted)}, and the spare {name_list(spare.names)}"
        fix = "if that is the same model, give it one name on both; otherwise load it on the spare"
        return Diagnosis("spare", Grade.WARN, detail, fix)
    fix = "give the spare every model of this server, under the same name"
    return Diagnosis("spare", Grade.FAIL, f"it lacks {name_list(missing)}", fix)


def _plain_name(name: str) -> str:
    """llama-server may name a model by its file, which each machine keeps where it likes."""
    return model_key(name.rpartition("/")[2] if name.endswith(".gguf") else name)


def _unrelated(target: Target, own: Stock | None, spare: Stock) -> tuple[str, ...]:
    """The spare's models that are left in peace, since this target would not probe them."""
    if not spare.on_demand:
        return ()
    probed = (target.model,) if target.model != "auto" else own.names if own else spare.names
    keys = {_plain_name(name) for name in probed if not target.skips(name)}
    return tuple(name for name in spare.names if _plain_name(name) not in keys)


def _reply(spare: Target, model: str, result: ProbeResult) -> Diagnosis:
    name = quote(model) if model else spare.url
    if result.skip:
        return Diagnosis("spare", Grade.OK, f"{name} was not asked for a reply: {result.reason}")
    if result.cause:
        return _failed(spare, name, result.cause, result.reason, busy=was_busy(result))
    said = quote(result.text or result.reasoning) if result.text or result.reasoning else "well"
    return Diagnosis("spare", Grade.OK, f"{name} answers {said} in {duration(result.total_s)}")


def _failed(spare: Target, name: str, cause: Cause, why: str, *, busy: bool = False) -> Diagnosis:
    if busy or cause in {Cause.LOADING, Cause.OVERLOADED}:
        fix = "run this again when the spare is ready and idle; if that lasts, see its log"
        return Diagnosis("spare", Grade.WARN, f"{name}: {why}", fix)
    if cause is Cause.AUTH:
        try:
            has_key = read_secret(spare.api_key_env, spare.api_key_file)
        except SecretError:
            detail = f"{name} was not checked, as the key cannot be read here"
            return Diagnosis("spare", Grade.WARN, detail, "see the check of the key above")
        why = "it refuses this server's key" if has_key else "it wants a key, and probed has none"
    fix = _FIXES.get(cause, "see the spare's log, and restart it")
    return Diagnosis("spare", Grade.FAIL, f"{name}: {why}", fix)
