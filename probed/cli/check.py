"""`probed check`: one probe, for people, scripts and monitoring plug-ins."""

import asyncio
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, aclosing, contextmanager
from dataclasses import replace
from pathlib import Path

import click

from probed.cli import USAGE_ERROR, Problem
from probed.cli import healthcheck as health
from probed.cli.options import as_root, config_option, load_config, service_variables
from probed.config import Target, find_config, normalize_url, parse_duration
from probed.config.paths import installed
from probed.model import Json
from probed.model.probes import ProbeResult
from probed.probe import learned
from probed.probe.once import check_once, was_busy
from probed.text import duration, printable, quote
from probed.transport import LocalError, Transport

OK, WARNING, FAILED = range(3)
DAEMON_WAIT_S = 2.0
_COLOURS = {OK: "green", WARNING: "yellow", FAILED: "red"}

Checked = tuple[str | None, dict[str, ProbeResult]]  # the kind of server, and each model's result


class _Check(click.Command):
    """With --healthcheck, a usage error also exits 1, since Docker knows only 0 and 1."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _unhealthy_on_error(healthcheck="--healthcheck" in args):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        with _unhealthy_on_error(healthcheck=ctx.params["healthcheck"]):
            return super().invoke(ctx)


@contextmanager
def _unhealthy_on_error(*, healthcheck: bool) -> Iterator[None]:
    try:
        yield
    except click.ClickException as error:
        if healthcheck:
            raise Problem(error.format_message(), health.UNHEALTHY) from None
        raise


@click.command(cls=_Check)
@click.argument("url", metavar="[URL|NAME]", required=False)
@config_option
@click.option("--timeout", type=parse_duration, metavar="DURATION", help="Such as 10s or 2m.")
@click.option("--model", metavar="NAME", help="The model to ask. Default: any loaded.")
@click.option("--api-key-env", metavar="VAR", help="The variable that holds the API key.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--healthcheck", is_flag=True, help="Exit 0 if healthy, busy or asleep, else 1. For Docker."
)
def check(
    url: str | None,
    config: Path | None,
    timeout: float | None,
    model: str | None,
    api_key_env: str | None,
    as_json: bool,
    healthcheck: bool,
) -> None:
    """Probe a server once, and say whether it is well.

    Give a URL or a target's name, or neither for every target in the config. This restarts
    nothing and loads no model.

    \b
    Exit codes:
      0  ok
      1  a warning, or skipped: the server is busy, or its model is not loaded
      2  failed
      3  a usage or config error
    """
    if timeout == 0:
        raise Problem("--timeout must be above 0")
    targets = [_target_at(url, config)] if url else _configured(config)
    # A target made from a bare URL has that URL as its name, and no daemon knows it.
    known = _known_to_daemon(config) if any(t.name != t.url for t in targets) else ({}, {})
    given = {"timeout": timeout, "model": model, "api_key_env": api_key_env}
    targets = [replace(t, **{key: v for key, v in given.items() if v}) for t in targets]  # type: ignore[arg-type]
    try:
        found = asyncio.run(_check_all(targets, *known, healthcheck=healthcheck))
        healthy = healthcheck and asyncio.run(_all_healthy(targets, found))
    except LocalError as error:
        raise Problem(f"cannot make a probe from this machine: {error}", USAGE_ERROR) from None

    if as_json:
        objects = {name: _as_json(*each) for name, each in found.items()}
        click.echo(json.dumps(next(iter(objects.values())) if url else {"targets": objects}))
    else:
        for name, (_, results) in found.items():
            for model, result in results.items():
                click.echo(_as_line(name, model, result))
    if healthcheck:
        sys.exit(health.HEALTHY if healthy else health.UNHEALTHY)
    codes = (_exit_code(result) for _, results in found.values() for result in results.values())
    sys.exit(max(codes, default=OK))


def _configured(config: Path | None) -> list[Target]:
    if find_config(config):
        return list(_targets(config).values())
    raise Problem("give a URL, such as `probed check localhost:8080`, or a config with -c FILE")


def _targets(config: Path | None) -> Mapping[str, Target]:
    """The config's targets. An API key that this shell lacks is taken from the service."""
    settings = load_config(config)
    lacking = {t.api_key_env for t in settings.targets.values() if t.api_key_env} - {*os.environ}
    if lacking and (path := find_config(config)):
        variables = service_variables(path, settings)
        if variables is None:
            click.echo(f"Warning: cannot read the service's API keys; {as_root()}", err=True)
        os.environ.update({k: v for k, v in (variables or {}).items() if v and k in lacking})
    return settings.targets


def _target_at(url: str, config: Path | None) -> Target:
    """The configured target with this name or URL, or else a new one with default settings."""
    named = config or os.environ.get("PROBED_CONFIG")
    try:
        targets = _targets(config) if named or any(installed()) else {}
    except Problem as error:
        if named or not re.search(r"[:./]|^\d+$|^localhost$", url):
            raise
        click.echo(f"Warning: probing without the config: {error}", err=True)  # a URL needs none
        targets = {}
    if url in targets:
        return targets[url]
    try:
        url = normalize_url(url)
    except ValueError as error:
        raise Problem(str(error)) from None
    return next((t for t in targets.values() if t.url == url), Target(name=url, url=url))


def _known_to_daemon(config: Path | None) -> tuple[Json, Json]:
    """What the daemon has learned about requests that harm a server.

    Returns the targets' status if the daemon answers, or else the documents in its store.
    """
    from probed.cli.remote import STATUS, Remote
    from probed.store.store import read_documents

    remote = Remote(find_config(config), None, DAEMON_WAIT_S, quiet=True)
    try:
        return remote.ask_any_version("GET", STATUS)["targets"], {}
    except Problem:
        settings = remote.location.settings
        return {}, read_documents(settings.state_dir, learned.KIND) if settings else {}


async def _check_all(
    targets: list[Target], statuses: Json, stored: Json, *, healthcheck: bool
) -> dict[str, Checked]:
    async def one(target: Target) -> Checked:
        if healthcheck and (busy := await health.skip_if_busy(target, transport)):
            return busy
        status = statuses.get(target.name)
        return await check_once(
            target, transport, status, stored, _command_lines, health.read_flows, read_driver
        )

    async with Transport() as transport, AsyncExitStack() as stack:
        read_driver = None
        if any(target.require_gpu for target in targets):
            from probed.setup.gpus import GpuLook

            read_driver = (await stack.enter_async_context(aclosing(GpuLook()))).driver
        found = await asyncio.gather(*map(one, targets))
    return {target.name: models for target, models in zip(targets, found, strict=True)}


async def _all_healthy(targets: list[Target], found: dict[str, Checked]) -> bool:
    async with Transport() as transport:
        each = (health.is_healthy(t, found[t.name][1], transport) for t in targets)
        return all(await asyncio.gather(*each))


def _command_lines(url: str, pattern: str) -> list[str]:
    from probed.host.scanner import port_command_lines

    return port_command_lines(url, pattern)


def _exit_code(result: ProbeResult) -> int:
    if result.skip or was_busy(result):
        return WARNING
    return FAILED if result.cause else WARNING if result.warnings else OK


def _as_line(name: str, model: str, result: ProbeResult) -> str:
    word, details = "skipped", [result.reason]
    if not result.skip:
        word = f"{result.verdict} ({result.cause})" if result.cause else "ok"
        word = "busy" if was_busy(result) else word
        if result.cause is None:
            details = [f"{quote(result.text or result.reasoning)} in {duration(result.total_s)}"]
            details = details if result.text or result.reasoning else [result.reason]
        details += [f"warning {warning}: {why}" for warning, why in result.warnings.items()]
        details += [f"advice: {result.advice}"] if result.advice else []
    model = f" {quote(model)}" if model else ""
    word = (
        word if os.environ.get("NO_COLOR") else click.style(word, fg=_COLOURS[_exit_code(result)])
    )
    return f"{name}{model}: {word}: {printable('; '.join(details))}"


def _as_json(server: str | None, results: dict[str, ProbeResult]) -> Json:
    """The worst model's result, with every model's beside it."""
    each = {model: _model_json(server, model, result) for model, result in results.items()}
    worst = max(results, key=lambda model: _exit_code(results[model]))
    return each[worst] | {"models": {m: v for m, v in each.items() if m}}


def _model_json(server: str | None, model: str, result: ProbeResult) -> Json:
    found: Json = {"verdict": None, "cause": None, "text": None, "model": model or None}
    found |= {"server": server, "detail": result.reason, "busy": was_busy(result)}
    if not result.skip:
        found |= {"verdict": result.verdict, "cause": result.cause, "text": result.text}
        found |= {"reasoning": result.reasoning, "advice": result.advice}
        found |= {"warnings": list(result.warnings), "findings": list(map(str, result.findings))}
        found |= {"first_token_s": result.first_token_s, "total_s": result.total_s}
    return found
