"""Guarded calls and streams, with the real openai and ollama packages, sync and async."""

import asyncio
import functools

import ollama
import openai
import pytest

from probed.client import Probed
from tests.support.fake_servers import FakeLlama, FakeOllama, in_thread
from tests.support.ports import free_port
from tests.support.waiting import until

ASK = {"model": "smol", "messages": [{"role": "user", "content": "a private question"}]}
GOOD = "Paris is\nthe capital."
LINE = "and then she said it again\n"
LOOP_TEXT = LINE * 30
LOOP = {"content": LOOP_TEXT}  # as a message
TOOL = {"text": "", "tool_calls": [{"function": {"name": "weather", "arguments": {}}}]}
ENDLESS = 100_000  # tokens, a millisecond apart: longer than any test waits


class Package:
    def __init__(self, name, url):
        self.native, self.is_async = "ollama" in name, "async" in name
        if self.native:
            kind = ollama.AsyncClient if self.is_async else ollama.Client
            self.client = kind(url, trust_env=False, verify=False)
            self.chat = self.client.chat
        else:
            kind = openai.AsyncOpenAI if self.is_async else openai.OpenAI
            http = openai.DefaultAsyncHttpxClient if self.is_async else openai.DefaultHttpxClient
            direct = http(trust_env=False, verify=False)
            self.client = kind(base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=direct)
            self.chat = self.client.chat.completions.create

    async def call(self, probed, **kwargs):
        result = (probed.acall if self.is_async else probed.call)(self.chat, **ASK, **kwargs)
        return await result if self.is_async else result

    async def stream(self, probed, leave_after=None):
        """The stream, and how many chunks it gave."""
        seen = 0
        if self.is_async:
            async with probed.astream(self.chat, **ASK, stream=True) as stream:
                async for _ in stream:
                    if (seen := seen + 1) == leave_after:
                        break
        else:
            with probed.stream(self.chat, **ASK, stream=True) as stream:
                for _ in stream:
                    if (seen := seen + 1) == leave_after:
                        break
        return stream, seen


@pytest.fixture(params=["openai", "async openai", "ollama", "async ollama"])
def package_name(request):
    return request.param


@pytest.fixture
def model(package_name):
    with in_thread(FakeOllama() if "ollama" in package_name else FakeLlama()) as server:
        server.text = GOOD
        yield server


@pytest.fixture
def package(package_name, model):
    return Package(package_name, model.url)


def behave(model, **behaviour):
    for name, value in behaviour.items():
        setattr(model, name, value)


async def test_an_answer_comes_back_whole(package, model, probed):
    result = await package.call(probed)
    assert (result.outcome, result.text, result.attempts) == ("ok", GOOD, 1)
    message = result.reply.message if package.native else result.reply.choices[0].message
    assert message.content == GOOD


async def test_a_loop_is_retried_with_looser_sampling(package, model, daemon):
    replies = iter([LOOP_TEXT, LOOP_TEXT, GOOD])
    model.text = lambda _: next(replies)
    sampling = {"temperature": 0, "presence_penalty": 1.5, "top_p": 0.9}
    result = await package.call(
        daemon.client(), **({"options": ollama.Options(**sampling)} if package.native else sampling)
    )
    assert (result.ok, result.attempts) == (True, 3)
    sent = [chat.json["options"] if package.native else chat.json for chat in model.chats]
    assert [each["temperature"] for each in sent] == [0, 0.3, 0.6]
    assert [each.get("frequency_penalty") for each in sent] == [None, 0.4, 0.8]
    assert {(each["presence_penalty"], each["top_p"]) for each in sent} == {(1.5, 0.9)}
    assert daemon.causes == {"loop": 2, None: 1}
    assert daemon.reports[1]["params"]["temperature"] == 0.3
    assert "private" not in str(daemon.reports)


async def test_garbage_is_never_returned(package, model, probed):
    model.text = LOOP_TEXT
    result = await package.call(probed)
    assert (result.outcome, result.cause, result.attempts) == ("unavailable", "loop", 3)
    assert (result.text, result.reply) == ("", None)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (TOOL, None),
        ({"text": "", "reasoning": "Let me see."}, None),
        ({"text": ""}, "empty"),
        ({"error": (500, "Compute error.")}, "server_error"),
        ({"error": (400, "messages is required")}, "bad_request"),
        ({"error": (429, "slow down")}, "overloaded"),
    ],
)
async def test_other_replies_get_their_cause_and_no_retry(package, model, probed, reply, cause):
    behave(model, **reply)
    result = await package.call(probed)
    assert (result.cause, result.attempts) == (cause, 1)
    assert (result.error is not None) == ("error" in reply)


async def test_probed_reads_an_errors_wording(package, model, daemon):
    model.error = (400, "Failed to parse grammar")
    assert (await package.call(daemon.client())).cause == "grammar"
    assert daemon.causes == {"grammar": 1}


@pytest.mark.parametrize("name", ["openai", "async openai", "ollama", "async ollama"])
async def test_a_dead_server_is_unavailable(name, probed):
    package = Package(name, f"http://127.0.0.1:{free_port()}")
    assert (await package.call(probed)).cause == "refused"
    assert (await package.stream(probed))[0].result.cause == "refused"


async def test_a_mistake_in_the_call_is_raised_and_not_reported(package, daemon):
    with pytest.raises(TypeError):
        await package.call(daemon.client(), temprature=1)
    assert daemon.reports == []


async def test_a_target_known_to_be_unhealthy_is_not_called(package, model, daemon):
    daemon.status = {"state": "restarting", "cause": "nan"}
    result = await package.call(daemon.client())
    stream, seen = await package.stream(daemon.client())
    assert (result.cause, result.attempts, stream.result, seen) == ("nan", 0, result, 0)
    assert model.requests == daemon.reports == []
    assert (await package.call(daemon.client(fail_fast=False))).ok


def test_a_sound_model_beside_a_broken_one_is_still_called(daemon):
    models = {"a": {"verdict": "ok"}, "b": {"verdict": "degenerate"}}
    daemon.status = {"state": "unhealthy", "cause": "loop", "models": models}
    results = [daemon.client().call(lambda model: "Hello.", model=name) for name in "ab"]
    assert [result.outcome for result in results] == ["ok", "unavailable"]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"text": GOOD}, None),
        (TOOL, None),
        ({"stream_error": (500, "Compute error.")}, "server_error"),
    ],
)
async def test_a_stream_is_judged_at_its_end(package, model, probed, reply, cause):
    behave(model, **reply)
    stream, seen = await package.stream(probed)
    assert seen > 0
    assert (stream.result.cause, stream.result.text) == (cause, "" if cause else reply["text"])


@pytest.mark.parametrize("field", ["text", "reasoning"])
async def test_a_looping_stream_is_cut_off_and_counted_once(package, model, daemon, field):
    behave(model, **{field: [LINE] * ENDLESS}, drip_s=0.001)
    stream, seen = await package.stream(daemon.client())
    assert stream.result.cause == "loop"
    assert seen < 50
    assert daemon.causes == {"loop": 1}
    await until(lambda: not model.in_flight)


async def test_leaving_a_stream_early_hangs_up_and_reports_nothing(package, model, daemon):
    behave(model, text=[GOOD] * ENDLESS, drip_s=0.001)
    stream, _ = await package.stream(daemon.client(), leave_after=1)
    await until(lambda: not model.in_flight)
    assert (stream.result, daemon.reports) == (None, [])


def test_any_function_is_retried_with_only_what_it_accepts(probed):
    def plain(prompt):
        return next(replies)

    def tunable(prompt, temperature=0.0):
        return "Hello." if temperature else LOOP_TEXT

    replies = iter([LOOP_TEXT, "Hello."])
    assert probed.call(plain, "hi").attempts == 2
    assert probed.call(functools.partial(tunable, "hi")).attempts == 2
    assert list(probed.stream(iter, ["Hel", "lo."])) == ["Hel", "lo."]
    with pytest.raises(TypeError, match="cannot find the text in a int"):
        probed.call(lambda: 5)


async def test_a_reply_obtained_elsewhere_can_be_reported(probed):
    parts = {"choices": [{"message": {"content": [{"type": "text", "text": "Hello."}]}}]}
    assert probed.report(parts, model="smol").text == "Hello."
    assert probed.report({"response": "Hello."}).ok
    assert probed.report({"error": "Compute error."}).cause == "server_error"
    assert probed.report("\ud800 and on " * 200_000).cause is not None
    assert (await probed.areport(TimeoutError())).cause == "timeout"


async def test_cancelling_a_call_is_not_a_report(daemon):
    entered = asyncio.Event()

    async def chat():
        entered.set()
        await asyncio.Future()

    call = asyncio.create_task(daemon.client().acall(chat))
    await entered.wait()
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert daemon.reports == []


@pytest.mark.parametrize(
    "options", [{"url": "localhost:9741"}, {"token": "a\nb"}, {"timeout": 0}, {"profile": "poem"}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Probed("chat", **options)
