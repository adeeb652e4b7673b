"""What users meet behind the proxy, with the daemon at its default settings."""

import asyncio
import errno
import io
import logging
import os
import time
from json import dumps

import aiohttp
import pytest

from probed.activity.proxy_protocol import ProxiedReply
from probed.model.causes import Cause
from probed.model.probes import Warn
from probed.model.units import Hold, Phase
from probed.proxy import decide, guard
from probed.proxy.errors import TRY_AGAIN
from tests.support.fake_servers import (
    FakeLlama,
    FakeLlamaSwap,
    FakeMinimal,
    FakeOllama,
    FakeSglang,
    Response,
)
from tests.support.proxy import by_prompt, greetings, proxied, sent_by_users
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

HELLO, GARBAGE = "Hello there!", "G" * 64
LOOP = "and so it goes " * 30
STORY = " ".join(f"Boat number {n} left at {n * 7 % 24} with {n * n} crates." for n in range(3))
BRIEF = {"timeout": 10, "turn_wait": 40, "busy_limit": 60}
LONG = [f" word{n * 7919 % 1000}" if n % 6 else "." for n in range(1, 200)]


async def bad_replies(daemon):
    [outage] = (await daemon.core.past("chat", 0, time.time())).outages
    return outage.bad_replies


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama, FakeMinimal])
@pytest.mark.parametrize(
    ("fault", "within_s"),
    [({"text": GARBAGE}, 6), ({"text": LOOP}, 6), ({"error": (500, "CUDA error: oops")}, 16)],
)
async def test_an_unstreamed_user_meets_no_garbage_and_no_error(
    behind, unit, kind, fault, within_s
):
    async with kind() as server, behind(server) as (daemon, user):
        for name, value in fault.items():
            setattr(server, name, value)
        answer = await user.ask()
        assert (answer.status, answer.text) == (200, HELLO)
        assert (unit.restarts, len(sent_by_users(server))) == (1, 2)
        assert answer.took_s < within_s  # errors must last for 10 s, and garbage need not
        await daemon.shows(lambda status: status.traffic.ok == 1)
        assert sum(daemon.status().traffic.causes.values()) == 1
        assert await bad_replies(daemon) == 0


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama])
async def test_garbage_stays_held_when_the_server_then_hangs(behind, unit, kind):
    async with kind() as server, behind(server, **BRIEF) as (_, user):
        unit.cpu_s, asked = lambda: 1.0, len(greetings(server))

        def garbage_then_silence(request):
            server.hang = len(greetings(server)) > asked
            return GARBAGE

        server.text = garbage_then_silence
        assert ((await user.ask()).text, unit.restarts) == (HELLO, 1)


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama])
async def test_a_streaming_user_meets_no_garbage(behind, unit, kind):
    async with kind() as server, behind(server) as (daemon, user):
        server.text, unit.restart_s = GARBAGE, 1
        assert [(await user.ask(stream=True)).text for _ in range(3)] == [HELLO] * 3
        assert await bad_replies(daemon) == 0
        assert unit.restarts == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_a_user_who_prompts_a_loop_gets_it_and_restarts_nothing(behind, unit, stream):
    async with FakeLlama() as server, behind(server, spike_min_reports=10) as (daemon, user):
        server.text, before = by_prompt(LOOP, HELLO), daemon.probe_count()
        for _ in range(20):
            assert (await user.ask(stream=stream)).text == LOOP
            await asyncio.sleep(0.2)
        assert 1 <= daemon.probe_count() - before <= 3  # as odd, as a loop, and a deep one
        assert (unit.restarts, len(sent_by_users(server))) == (0, 20)
        assert Warn.SPIKE in daemon.status().warnings


@pytest.mark.parametrize("error", [(500, "your template is odd"), (400, "no"), (429, "later")])
async def test_an_error_of_a_sound_server_is_delivered_as_it_came(behind, unit, error):
    async with FakeLlama() as server, behind(server) as (daemon, user):
        server.error, before = by_prompt(error, None), daemon.probe_count()
        answer = await user.ask()
        assert (answer.status, answer.error, answer.took_s) == (*error, 0)
        await asyncio.sleep(1)
        assert daemon.probe_count() - before == (error[0] == 500)
        assert (unit.restarts, len(sent_by_users(server))) == (0, 1)


async def test_requests_wait_through_a_crash_and_a_slow_load(behind, unit):
    async with FakeLlama() as server, behind(server) as (daemon, user):
        server.hang = True
        in_flight = asyncio.create_task(user.ask())
        await until(lambda: sent_by_users(server))
        await server.stop()
        unit.started = time.monotonic()  # systemd starts it again
        later = asyncio.create_task(user.ask(stream=True))
        listing = asyncio.create_task(status_of(f"{user.url}/v1/models"))
        assert await status_of(f"{user.url}/health") == 502
        await asyncio.sleep(20)
        assert daemon.status().proxy.waiting == 3
        server.hang, server.loading = False, True
        await server.start()
        await asyncio.sleep(20)
        server.loading, began = False, time.monotonic()
        assert [(await each).text for each in (in_flight, later)] == [HELLO, HELLO]
        assert (await listing, unit.restarts) == (200, 0)
        assert time.monotonic() - began < 2


async def status_of(url):
    async with aiohttp.request("GET", url) as answer:
        return answer.status


async def test_a_server_that_is_down_for_a_moment_is_not_restarted_any_sooner(
    behind, unit, systemd
):
    async with FakeLlama() as server, behind(server) as (_, user):
        systemd.port = type(systemd.port)(holder=unit.name, ours=True)
        await server.stop()
        asking = asyncio.create_task(user.ask())
        await asyncio.sleep(4)
        await server.start()
        assert ((await asking).text, unit.restarts) == (HELLO, 0)


async def test_after_proxy_wait_the_user_gets_a_503_that_says_why(behind, unit):
    async with FakeLlama() as server, behind(server, proxy_wait=20) as (_, user):
        server.text, unit.on_restart = GARBAGE, lambda: setattr(server, "frozen", True)
        answer = await user.ask()
        assert (answer.status, round(answer.took_s)) == (503, 20)
        assert "did not come back in time" in answer.error
        assert int(answer.headers["Retry-After"]) > 0


@pytest.mark.parametrize(
    ("kind", "shape"),
    [(FakeLlama, {"error": dict}), (FakeOllama, {"error": str}), (FakeSglang, {"message": str})],
)
async def test_with_no_restart_coming_it_refuses_at_once_and_sees_the_cure(behind, kind, shape):
    async with kind() as server, behind(server, unit=None) as (_, user):
        server.text = GARBAGE
        first, second = await user.ask(), await user.ask(stream=True)
        assert (first.status, second.status, len(sent_by_users(server))) == (503, 503, 1)
        assert second.took_s < 0.1
        assert all(type(second.frames[0][key]) is value for key, value in shape.items())
        assert "faulty replies" in str(second.frames) and "GGGG" not in str(second.frames)
        server.heal()
        await asyncio.sleep(6)
        assert (await user.ask()).text == HELLO


async def test_a_cooldown_is_waited_out_only_if_it_ends_in_time(behind, unit):
    async with FakeLlama() as server, behind(server, cooldown=40, proxy_wait=20) as (_, user):
        server.text = GARBAGE
        await user.ask()
        server.text = GARBAGE
        refused = await user.ask()
        assert (refused.status, refused.took_s < 5) == (503, True)
        assert 35 < int(refused.headers["Retry-After"]) <= 40
        await asyncio.sleep(25)
        answer = await user.ask()
        assert (answer.text, answer.error, unit.restarts) == (HELLO, None, 2)


async def test_a_cure_that_fails_gives_an_error_and_no_garbage(behind, unit):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text, unit.on_restart = GARBAGE, lambda: None
        assert (await user.ask()).status == 503
        assert len(sent_by_users(server)) <= 2


async def test_a_stopped_server_is_named_and_its_start_is_not_waited_for(behind, unit):
    async with FakeLlama() as server, behind(server) as (_, user):
        await server.stop()
        unit.phase = Phase.STOPPED
        answers = [await user.ask() for _ in range(5)]
        assert {(each.status, each.error) for each in answers} == {
            (503, f"probed: the server is stopped. {TRY_AGAIN}")
        }
        assert sum(each.took_s for each in answers) < 1
        await server.start()
        assert (await user.ask()).text == HELLO


async def fail_to_connect(user, monkeypatch, code):
    async def connect(_address, _tls):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(user.proxy.network, "connect", connect)
    answers = [await user.ask() for _ in range(3)]
    await asyncio.sleep(2)
    return {(answer.status, answer.error) for answer in answers}


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENFILE, errno.ENOBUFS])
async def test_the_proxy_s_own_lack_of_sockets_is_not_held_against_the_server(
    behind, monkeypatch, caplog, code
):
    async with FakeLlama() as server, behind(server) as (daemon, user):
        probes = daemon.probe_count()
        why = f"probed: the proxy cannot open a connection to the server ({os.strerror(code)})"
        assert await fail_to_connect(user, monkeypatch, code) == {(503, f"{why}. {TRY_AGAIN}")}
        assert (daemon.status().traffic.causes, daemon.probe_count()) == ({}, probes)
        assert caplog.text.count("the proxy cannot open a connection") == 1


async def test_a_refused_connection_is_held_against_the_server(behind, monkeypatch):
    async with FakeLlama() as server, behind(server) as (daemon, user):
        probes = daemon.probe_count()
        why = f"probed: the server cannot be reached ({Cause.REFUSED.in_words}). {TRY_AGAIN}"
        assert await fail_to_connect(user, monkeypatch, errno.ECONNREFUSED) == {(502, why)}
        assert daemon.status().traffic.causes == {Cause.REFUSED: 3}
        assert daemon.probe_count() > probes


async def test_the_queue_is_bounded(behind, unit, monkeypatch):
    monkeypatch.setattr(decide, "WAITING_MAX", 3)
    async with FakeLlama() as server, behind(server) as (daemon, user):
        server.text, unit.on_restart = GARBAGE, lambda: setattr(server, "loading", True)
        waiting = [asyncio.create_task(user.ask())]
        await asyncio.sleep(1)
        waiting += [asyncio.create_task(user.ask()) for _ in range(3)]
        await asyncio.sleep(1)
        [refused] = [each.result() for each in waiting if each.done()]
        assert (refused.status, "3 requests are waiting" in refused.error) == (503, True)
        waiting[1].cancel()  # one who leaves is never sent
        await daemon.shows(lambda status: status.proxy.waiting == 2)
        server.heal()
        await asyncio.wait(waiting)
        assert len(sent_by_users(server)) == 3


async def test_a_dry_run_holds_and_cuts_nothing(behind):
    async with FakeLlama() as server, behind(server, {"dry_run": True}) as (daemon, user):
        server.text = GARBAGE
        assert (await user.ask()).took_s == 0
        await daemon.reaches("unhealthy", hold=Hold.DRY_RUN)
        server.text, server.drip_s = ["G"] * 300, 0.01
        answer = await user.ask(stream=True)
        assert (answer.text, answer.error) == ("G" * 300, None)


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama])
async def test_an_endless_stream_of_garbage_is_ended_and_holds_no_restart(behind, unit, kind):
    async with kind() as server, behind(server) as (daemon, user):
        server.text, server.drip_s = by_prompt([" and so on"] * 5000, GARBAGE), 0.02
        unit.restart_s = 1
        answer = await user.ask(stream=True)
        assert answer.error.startswith("probed: the server ") and answer.took_s < 10
        await until(lambda: unit.restarts, timeout=3)
        assert not daemon.status().tally.holds


async def test_a_stream_of_garbage_that_breaks_off_ends_with_an_error_too(behind):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text, server.drip_s, server.reset_after = by_prompt([LOOP] * 9, HELLO), 0.1, 5
        assert "cannot be continued" in (await user.ask(stream=True)).error


async def test_a_sound_stream_holds_the_restart_and_later_ones_wait(behind, unit):
    async with FakeMinimal() as server, behind(server) as (daemon, user):
        server.text, server.drip_s = by_prompt(LONG, GARBAGE), 0.5
        long = asyncio.create_task(user.ask(stream=True))
        await asyncio.sleep(60)
        status = daemon.status()
        assert (status.hold, status.turns, unit.restarts) == (Hold.TURN, 1, 0)
        assert (await user.ask("Something else")).text == HELLO
        assert ((await long).text, unit.restarts) == ("".join(LONG), 1)


async def test_an_unstreamed_turn_holds_it_for_30_s_and_is_then_sent_again(behind, unit):
    async with FakeMinimal() as server, behind(server) as (daemon, user):
        server.text, server.drip_s = by_prompt(["G"] * 5000, GARBAGE), 0.02
        asking = asyncio.create_task(user.ask())
        await asyncio.sleep(55)
        assert (daemon.status().hold, unit.restarts) == (Hold.TURN, 0)
        await asyncio.sleep(20)
        assert unit.restarts == 1
        await server.stop()
        await server.start()
        assert (await asking).text == HELLO


async def test_output_through_the_proxy_is_progress_on_a_server_with_no_signals(
    behind, unit, systemd
):
    systemd.flows = lambda: None
    async with FakeMinimal() as server, behind(server, **BRIEF) as (daemon, user):
        server.text, server.drip_s = LONG, 0.8
        long = asyncio.create_task(user.ask(stream=True))
        await until(lambda: sent_by_users(server))
        server.hang = True  # for whoever comes now
        await asyncio.sleep(140)
        status = daemon.status()
        assert (status.state, "through the proxy kept moving" in status.reason) == ("busy", True)
        assert ((await long).text, unit.restarts) == ("".join(LONG), 0)


async def test_only_work_counts_as_a_turn(behind):
    async with FakeLlama() as server, behind(server) as (daemon, user):
        server.routes["/tokenize"] = server.routes["/v1/embeddings"] = slow
        for path, turns in (("/tokenize", 0), ("/v1/embeddings", 1)):
            user.path = path
            asking = asyncio.create_task(user.ask())
            await asyncio.sleep(2)
            assert daemon.status().turns == turns
            await asking


async def slow(_request):
    await asyncio.sleep(5)
    return Response({})


async def test_only_the_broken_model_waits_for_its_unload(behind, unit):
    async with FakeOllama("a:latest", "b:latest") as server, behind(server) as (daemon, user):
        broken = server.models["a:latest"]
        broken.text, broken.heals_on_unload, broken.drip_s = GARBAGE, True, 0.1
        held = asyncio.create_task(user.ask(model="a"))
        await daemon.reaches("suspect")
        other = await user.ask(model="b", stream=True)
        assert (other.text, other.took_s, held.done()) == (HELLO, 0, False)
        assert (await held).text == HELLO
        assert (("unload", "a:latest") in server.effects, unit.restarts) == (True, 0)


async def test_only_the_model_of_the_restarting_unit_waits(tmp_path, systemd):
    async with FakeLlamaSwap("a", "b") as server:
        first, second = systemd.add("llm@a.service"), systemd.add("llm@b.service")
        chat = {"url": server.url, "unit": "llm@{model}.service"}
        async with proxied(tmp_path, chat=chat) as (daemon, user):
            await daemon.reaches("healthy")
            server.models["a"].text = GARBAGE
            first.on_restart = lambda: setattr(server.models["a"], "hang", True)
            held = asyncio.create_task(user.ask(model="a"))
            await until(lambda: first.restarts)
            await asyncio.sleep(1)
            assert (await user.ask(model="b")).took_s == 0
            server.heal()
            assert ((await held).text, second.restarts) == (HELLO, 0)


@pytest.mark.parametrize("gap_s", [1, 35])
async def test_a_healthy_ollama_conversation_keeps_its_model_and_its_cache(behind, gap_s):
    async with (
        FakeOllama(idle_s=300) as server,
        behind(server, max_verdict_age=100) as (daemon, user),
    ):
        server.text = by_prompt(STORY, HELLO)
        await user.ask(options={"num_thread": 2, "temperature": 0.3})  # the user's own reload
        server.effects.clear()
        began = time.monotonic()
        while time.monotonic() < began + 210:
            await asyncio.sleep(gap_s)
            await user.ask(options={"num_thread": 2, "temperature": 0.3}, stream=True)
        probes = [each for each in greetings(server) if each.at > began]
        assert [each.json["options"]["num_thread"] for each in probes] == [2, 2]
        assert probes[1].at - probes[0].at >= 99
        assert probes[0].json["options"]["temperature"] == 0
        assert {effect for effect, _ in server.effects} == {"timer"}
        assert not daemon.status().warnings


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("temperature", "restarts"), [(0, 1), (0.7, 0)])
async def test_a_repeated_request_shows_fluent_nonsense(
    behind, unit, stream, temperature, restarts
):
    async with FakeOllama(idle_s=300) as server, behind(server) as (_, user):
        server.text = by_prompt(STORY, HELLO)
        await user.ask(options={"temperature": temperature}, stream=stream)
        server.text = by_prompt("The cat is running away from the bushes.", GARBAGE)
        await user.ask(options={"temperature": temperature}, stream=stream)
        await asyncio.sleep(10)
        assert unit.restarts == restarts


async def test_a_reply_that_has_changed_for_good_costs_one_probe(behind):
    async with FakeOllama(idle_s=300) as server, behind(server) as (_, user):
        server.text = by_prompt(STORY, HELLO)
        await user.ask(options={"temperature": 0})
        server.text, before = by_prompt("The harbour is calm.", HELLO), len(greetings(server))
        for _ in range(3):
            assert (await user.ask(options={"temperature": 0})).text == "The harbour is calm."
            await asyncio.sleep(6)
        assert len(greetings(server)) == before + 1


async def test_the_proxy_ends_the_warning_that_probes_reload(behind):
    async with FakeOllama(idle_s=300, slow_loads=True) as server, behind(server) as (daemon, user):
        server.drip_s = 0.01  # a request that takes no time leaves no mark of use
        daemon.core.probe("chat")
        await asyncio.sleep(35)
        server.use(num_thread=2)
        daemon.core.probe("chat")
        await daemon.shows(lambda status: Warn.PROBE_RELOADS in status.warnings)
        await user.ask(options={"num_thread": 2})
        server.effects.clear()
        await asyncio.sleep(40)
        daemon.core.probe("chat")
        await daemon.probes(1)
        assert (daemon.status().warnings, server.effects[-1][0]) == ({}, "timer")


async def test_a_refused_request_shapes_no_probe(behind):
    async with FakeOllama() as server, behind(server) as (daemon, user):
        server.routes["/api/generate"], user.path = Response("", 403), "/api/generate"
        assert (await user.ask(options={"num_gpu": 0})).status == 403
        await asyncio.sleep(1)
        daemon.core.probe("chat")
        await daemon.probes(1)
        assert "num_gpu" not in greetings(server)[-1].json["options"]


async def test_a_failed_load_is_told_and_restarts_nothing(behind, unit):
    async with FakeOllama() as server, behind(server) as (daemon, user):
        big = server.install("big:latest")
        words = "model requires more system memory (40 GiB) than is available"
        server.routes["/api/generate"], user.path = Response({"error": words}, 500), "/api/generate"
        assert (await user.ask(model="big")).error == words
        status = await daemon.shows(lambda status: Warn.LOAD_FAILED in status.warnings)
        assert '"big" got a server error about memory' in status.warnings[Warn.LOAD_FAILED]
        assert (status.traffic.causes, big.state) == ({Cause.SERVER_ERROR: 1}, "unloaded")
        user.path = "/api/chat"
        await user.ask(model="big")
        await daemon.shows(lambda status: not status.warnings)
        assert unit.restarts == 0


async def test_a_daemon_that_stops_answering_lets_everything_through(behind, monkeypatch):
    async with FakeLlama() as server, behind(server, unit=None) as (daemon, user):
        server.text = GARBAGE
        assert (await user.ask()).status == 503
        monkeypatch.setattr("probed.web.bodies.read", lambda _: asyncio.sleep(3600))
        await asyncio.sleep(3.5)
        answer = await user.ask()
        assert (answer.text, answer.took_s) == (GARBAGE, 0)
        await asyncio.sleep(60)
        assert Warn.PROXY_DOWN in daemon.status().warnings
        assert not daemon.status().proxy.connected


async def test_a_bug_in_judging_lets_the_reply_through(behind, monkeypatch, caplog):
    def broken(_self, chunk):
        raise ValueError(chunk)

    async with FakeLlama() as server, behind(server) as (_, user):
        monkeypatch.setattr("probed.proxy.watch.ReplyWatch.feed", broken)
        server.text = by_prompt(STORY, HELLO)
        assert [(await user.ask(stream=each)).text for each in (False, True)] == [STORY, STORY]
        assert caplog.text.count("left a reply unjudged") == 1 and "Boat" not in caplog.text


async def test_users_words_stay_in_the_proxy(behind, tmp_path, monkeypatch, caplog):
    from probed.web import bodies

    caplog.set_level(logging.DEBUG)
    heard, parse = [], bodies.parse_json
    monkeypatch.setattr(bodies, "parse_json", lambda body: heard.append(body) or parse(body))
    async with FakeLlama() as server, behind(server, keep_report_text=True) as (daemon, user):
        server.text = by_prompt("my diagnosis is " * 40, GARBAGE)
        await user.ask(user="diagnosis")
        server.error = by_prompt((500, "cannot parse: diagnosis"), None)
        await user.ask()
        await daemon.shows(lambda status: len(status.traffic.causes) == 2)
    stored = [path.read_bytes() for path in (tmp_path / "state").iterdir()]
    everything = b"".join([*heard, *stored, caplog.text.encode()])
    assert b"diagnosis" not in everything and b"harbour" not in everything


async def test_only_the_token_s_holder_may_speak_as_the_proxy(behind, tmp_path):
    async with FakeLlama() as server, behind(server) as (daemon, _):
        url, token = daemon.url, (tmp_path / "state/token").read_text().strip()
        for headers, status in (({}, 401), ({"Authorization": f"Bearer {token}"}, 400)):
            body = {"targets": {"chat": {"models": 1}}}
            async with aiohttp.request("POST", f"{url}/proxy", json=body, headers=headers) as got:
                assert got.status == status
        assert daemon.status().proxy.connected


ODD = ["| a | b |\n|", "-" * 140, "|\n", *LONG]  # sound, and a false alarm


async def test_garbage_is_held_while_its_probe_waits_behind_a_long_turn(behind):
    async with FakeMinimal() as server, behind(server) as (_, user):
        server.text, server.drip_s = by_prompt(GARBAGE, LONG), 0.25
        other = asyncio.create_task(user.ask("Something else", stream=True))
        await asyncio.sleep(1)
        server.text, server.hang = GARBAGE, by_prompt(False, True)
        other.add_done_callback(lambda _: setattr(server, "hang", False))
        assert (await user.ask()).text == HELLO
        assert (await other).text == "".join(LONG)


async def test_and_while_its_probe_is_turned_away(behind):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text, server.error = GARBAGE, by_prompt(None, (429, "busy"))
        held = asyncio.create_task(user.ask())
        await asyncio.sleep(20)
        server.error = None
        assert (await held).text == HELLO


async def test_and_while_the_probes_after_a_failed_one_are_turned_away(behind):
    async with FakeLlama() as server, behind(server) as (_, user):
        asked = len(greetings(server))
        server.text = GARBAGE
        server.error = lambda _: (429, "busy") if len(greetings(server)) > asked + 1 else None
        held = asyncio.create_task(user.ask())
        await asyncio.sleep(20)
        server.error = None
        assert (await held).text == HELLO


async def test_on_a_server_too_busy_for_a_probe_a_sound_reply_clears_a_false_alarm(behind):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text = by_prompt(LOOP, STORY)
        server.error = lambda request: (429, "busy") if "Say hello" in request.prompt else None
        other = asyncio.create_task(user.ask("Something else"))
        held = asyncio.create_task(user.ask())
        await other
        while not held.done():
            await user.ask("Something else")
            await asyncio.sleep(1)
        assert held.result().text == LOOP and held.result().took_s < 40


@pytest.mark.parametrize("garbage", [["."] * 16, ["usually", *["ppo"] * 15]])
async def test_after_a_stream_of_garbage_the_next_is_kept_back(behind, garbage):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text, server.drip_s = garbage, 0.05
        await user.ask(stream=True)
        assert (await user.ask(stream=True)).text == HELLO


async def test_another_models_restart_cuts_no_stream(tmp_path, systemd):
    async with FakeLlamaSwap("a", "b") as server:
        a, b = server.models["a"], server.models["b"]
        first = systemd.add("llm@a.service", a.heal)
        systemd.add("llm@b.service")
        chat = {"url": server.url, "unit": "llm@{model}.service"}
        async with proxied(tmp_path, chat=chat) as (daemon, user):
            await daemon.reaches("healthy")
            b.text, b.drip_s = by_prompt(ODD, HELLO), 0.3
            stream = asyncio.create_task(user.ask(model="b", stream=True))
            await asyncio.sleep(8)
            a.text = GARBAGE
            assert (await user.ask(model="a")).text == HELLO
            assert ((await stream).text, first.restarts) == ("".join(ODD), 1)


async def test_a_model_is_shielded_under_its_alias_too(behind, unit):
    async with FakeLlamaSwap("a") as server, behind(server) as (_, user):
        server.aliases["gpt-4o"], server.text = "a", GARBAGE
        assert ((await user.ask(model="gpt-4o")).text, unit.restarts) == (HELLO, 1)


async def test_a_broken_model_can_be_unloaded_by_hand(behind):
    async with FakeOllama() as server, behind(server, unit=None) as (_, user):
        server.text = GARBAGE
        assert (await user.ask()).status == 503
        assert (await user.ask(messages=[], keep_alive=0)).frames[0]["done_reason"] == "unload"


async def test_a_backlog_of_replies_reaches_the_daemon_in_parts(behind):
    async with FakeLlama() as server, behind(server) as (daemon, user):
        for _ in range(guard.REPLIES_MAX):
            user.proxy.guards["chat"].record(ProxiedReply(model="模" * 200, judged=True))
        await daemon.shows(lambda status: status.traffic.ok == guard.REPLIES_MAX)


async def test_a_key_deep_in_a_large_request_names_no_model(behind):
    async with FakeOllama() as server, behind(server) as (daemon, user):
        server.routes["/api/chat"] = Response({"error": "oops"}, 500)
        body = {"messages": [{"arguments": {"model": "private"}, "images": ["A" * (5 << 20)]}]}
        async with aiohttp.request("POST", f"{user.url}/api/chat", data=io.StringIO(dumps(body))):
            await asyncio.sleep(8)
        assert Warn.LOAD_FAILED not in daemon.status().warnings
