"""Check everything that a restart and its alert depend on. Restarts nothing, loads no model."""

import asyncio
import os
import shlex
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import probed
from probed.config import Fleet, Settings, Target
from probed.config.secrets import SecretError, read_secret
from probed.control import port_owner
from probed.control.systemd.manager import Managers
from probed.fleet import FleetGate
from probed.host.scanner import port_command_lines
from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.model.status import State
from probed.notify import check_receiver
from probed.probe import learned
from probed.probe.once import check_once
from probed.servers.recognise import connect
from probed.setup import named
from probed.setup.discover import is_dormant
from probed.setup.doctor import checks, gpus
from probed.setup.doctor.checks import Diagnosis, Grade
from probed.setup.doctor.proxy import ProxyChecks
from probed.setup.doctor.restart import RestartChecks, as_root
from probed.setup.doctor.server_error import led_by, read_error
from probed.setup.doctor.spare import check_spare
from probed.setup.gpus import GpuLook
from probed.setup.layout import with_sudo
from probed.setup.service import Service, daemon_status, daemon_url
from probed.store.store import read_documents
from probed.text import quote
from probed.transport import Transport

TARGETS_AT_ONCE = 8

Section = tuple[str, list[Diagnosis]]


class Doctor:
    """Runs the checks. `service` is the one that runs this config, if any does.

    `config` is the file, if the operator named it.
    """

    def __init__(
        self, settings: Settings, service: Service | None, config: Path | None = None
    ) -> None:
        self._settings, self._service, self._config = settings, service, config
        self._managers = Managers()
        self._restart = RestartChecks(settings, service, self._managers)
        layout = service.layout if service else None
        self._proxy = ProxyChecks(settings, layout, self._command("install"))
        self._gpus = GpuLook()
        self._slots = asyncio.Semaphore(TARGETS_AT_ONCE)
        self._status: Json | None = None
        self._stored: dict[str, Json] = {}

    async def examine(self, *, send: bool) -> AsyncIterator[Section]:
        """Yield a title and its diagnoses, section by section. `send`: send a test alert."""
        self._use_service_secrets()
        self._status = await asyncio.to_thread(daemon_status, self._settings, with_token=True)
        if self._status is None:
            self._stored = read_documents(self._settings.state_dir, learned.KIND)
        yield "probed", [*self._daemon(), *self._version(), *self._proxy.leftovers()]
        try:
            async with Transport() as transport:
                targets = self._settings.targets.values()
                tasks = [asyncio.create_task(self._target(each, transport)) for each in targets]
                if found := await self._gpu():
                    yield "GPU", found
                for target, task in zip(targets, tasks, strict=True):
                    yield target.name, await task
        finally:
            self._managers.close()
            await self._gpus.aclose()
        if self._settings.fleet:
            yield "fleet", [await self._etcd(self._settings.fleet)]
        if self._settings.notify:
            yield "alerts", [result async for result in self._receivers(send)]

    def _use_service_secrets(self) -> None:
        """Test with the service's secrets: a key that only this shell has would hide a fault."""
        if self._service and self._service.variables is not None:
            for name in named.secret_variables(self._settings):
                os.environ.pop(name, None)
                if name in self._service.variables:
                    os.environ[name] = self._service.variables[name]

    def _command(self, verb: str) -> str:
        """How to type `probed VERB` for this config."""
        if self._service:
            return self._service.layout.command(verb)
        verb += f" -c {shlex.quote(str(self._config))}" if self._config else ""
        return with_sudo(verb) if verb.split()[0] == "install" else f"probed {verb}"

    def _daemon(self) -> Iterator[Diagnosis]:
        service, status = self._service, self._status
        if self._settings.dry_run:
            fix = "to let probed restart servers, remove `dry_run` from the config"
            yield Diagnosis("config", Grade.WARN, "dry_run is on, so nothing is restarted", fix)
        if service is None:
            detail = "probed is not installed as a service with this config"
            yield Diagnosis("service", Grade.WARN, detail, f"run `{self._command('install')}`")
            return
        layout = service.layout
        reinstall = f"run `{layout.command('install')}`"
        if service.state != "active":
            log = layout.journalctl("probed")
            detail = f"probed.service is {service.state}, so no server is being watched"
            yield Diagnosis("service", Grade.FAIL, detail, f"see `{log}`, then {reinstall}")
        elif status is None:
            detail = f"probed.service does not answer at {daemon_url(self._settings)}"
            yield Diagnosis("service", Grade.FAIL, detail, reinstall)
        elif status["targets"].keys() != self._settings.targets.keys():
            detail = "the running probed has not loaded this config: it watches other targets"
            yield Diagnosis("service", Grade.FAIL, detail, reinstall)
        elif not service.enabled:
            yield Diagnosis("service", Grade.WARN, "it runs, but will not start at boot", reinstall)
        else:
            yield Diagnosis("service", Grade.OK, f"running, at {daemon_url(self._settings)}")
        for problem in status["problems"] if status else ():
            yield Diagnosis("service", Grade.FAIL, problem)

    def _version(self) -> Iterator[Diagnosis]:
        service, status = self._service, self._status
        if status is None:
            return
        detail = checks.version_mismatch(status, probed.__version__)
        same_code = service is not None and service.program == sys.executable
        if detail and service:
            fix = f"run `{service.layout.command('install', full_path=not same_code)}`"
            yield Diagnosis(
                "version", Grade.WARN, detail, f"{fix} to switch the service to this version"
            )
        elif detail:
            yield Diagnosis("version", Grade.WARN, detail, "stop `probed run`, and start it again")

    async def _gpu(self) -> list[Diagnosis]:
        status, now = self._status or {}, time.monotonic()
        reading = gpus.since_escalation(await self._gpus.reading(), status, now)
        return list(gpus.diagnose(reading, status, self._command))

    async def _etcd(self, fleet: Fleet) -> Diagnosis:
        gate = FleetGate(fleet, "doctor")
        try:
            problem = await gate.problem()
        finally:
            await gate.close()
        if not problem:
            detail = f"etcd accepts requests for the group {fleet.group}"
            return Diagnosis("etcd", Grade.OK, detail)
        files = filter(None, (fleet.password_file, fleet.key_file))
        if self._service and (
            (fleet.password_env and self._service.variables is None)
            or (os.geteuid() and not all(os.access(file, os.R_OK) for file in files))
        ):
            detail = "not checked: this user cannot read its password or key"
            return Diagnosis("etcd", Grade.WARN, detail, as_root())
        fix = "check `endpoints`, the certificates and the login, which needs readwrite on /probed/"
        return Diagnosis("etcd", Grade.FAIL, problem, fix)

    async def _target(self, target: Target, transport: Transport) -> list[Diagnosis]:
        async with self._slots:
            listener = await asyncio.to_thread(port_owner.owner, target.url)
            status = (self._status or {}).get("targets", {}).get(target.name, {})
            model = status.get("model") if target.model == "auto" else target.model
            dormant = listener is not None and await is_dormant(listener)
            if dormant:
                detail = "not asked: it is idle, and a connection would start it"
                results = [Diagnosis("server", Grade.OK, detail)]
            else:
                server, probes = await check_once(
                    target,
                    transport,
                    status,
                    self._stored,
                    port_command_lines,
                    read_driver=self._gpus.driver,
                )
                model = next(iter(probes)) or model
                answers = checks.answers(target, server, probes, self._command)
                results = [self._as_service(result, target, status) for result in answers]
                if server == "llamacpp" and not any(result.grade for result in results):
                    results += await _ignored_name(target, transport)
            results += await self._proxy.run(target, listener, transport, ask=not dormant)
            results += await check_spare(target, listener, status, transport, ask=not dormant)
            results += [result async for result in self._restart.run(target, model, listener)]
            error = status.get("server_error") or await read_error(target, model, self._managers)
            return led_by(error, results)

    def _as_service(self, result: Diagnosis, target: Target, status: Json) -> Diagnosis:
        """Correct a diagnosis of the key, since the service may have another than this shell."""
        if result.name != "key" or self._service is None:
            return result
        layout = self._service.layout
        reinstall = f"run `{layout.command('install')}`"
        refused = status.get("state") == State.MISCONFIGURED and status.get("cause") == Cause.AUTH
        if result.grade is Grade.OK and refused:
            detail = f"it works here, but not for the service: {status['reason']}"
            return Diagnosis("key", Grade.FAIL, detail, reinstall)
        if result.grade is Grade.OK:
            return result
        if os.geteuid() and status and not refused and not _can_read_key(target):
            return Diagnosis("key", Grade.WARN, "not checked: this user cannot read it", as_root())
        where = f", in {layout.env}" if target.api_key_env else ""
        return replace(result, fix=f"{result.fix}{where}; then {reinstall}")

    async def _receivers(self, send: bool) -> AsyncIterator[Diagnosis]:
        hidden = self._service is not None and self._service.variables is None
        for index, receiver in enumerate(self._settings.notify):
            name, what = receiver.type, f"notify[{index}]"
            problem = await check_receiver(receiver, send=send)
            if problem is None:
                untried = f"is set up; to try it, run `{self._command('doctor --send-test')}`"
                done = "took a test alert" if send else untried
                yield Diagnosis(name, Grade.OK, f"{what} {done}")
            elif hidden and (receiver.url_env or receiver.token_env):
                yield Diagnosis(name, Grade.WARN, f"{what}: {problem}", as_root())
            else:
                fix = "check its URL and token, and that the receiver runs"
                yield Diagnosis(name, Grade.FAIL, f"{what}: {problem}", fix)


def _can_read_key(target: Target) -> bool:
    try:
        read_secret(target.api_key_env, target.api_key_file)
    except SecretError:
        return False
    return True


async def _ignored_name(target: Target, transport: Transport) -> list[Diagnosis]:
    """Warn of a wrong `model`, which no probe finds: llama-server answers to any name."""
    if target.model == "auto":
        return []
    with suppress(Fault):
        server = await connect(replace(target, model="auto"), transport, target.timeout)
        loaded = [model.name for model in (await server.survey(target.timeout)).models]
        if not server.on_demand and target.model not in loaded:
            detail = (
                f"unknown model {quote(target.model)}: the server answers with {quote(loaded[0])}"
            )
            return [Diagnosis("model", Grade.WARN, detail, "set `model` to that, or to auto")]
    return []
