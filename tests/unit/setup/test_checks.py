"""The doctor's conclusions, for faults that the real servers do not have on request."""

import pytest

from probed.config import Receiver, Settings, Target
from probed.control.port_owner import Listener
from probed.probe.once import check_once
from probed.setup.doctor import Doctor, checks
from probed.setup.doctor.checks import Grade
from probed.transport import Transport
from tests.support.fake_servers import FakeLlama, FakeVllm, HttpServer, Response
from tests.support.ports import free_port


def target(**settings):
    return Target(**{"name": "chat", "url": "http://127.0.0.1:1", **settings})


@pytest.mark.parametrize(
    ("server", "settings", "last"),
    [
        (FakeVllm, {}, ("model", Grade.OK)),
        (lambda: FakeVllm(api_key="secret"), {}, ("key", Grade.FAIL)),
        (FakeVllm, {"api_key_env": "NOT_SET_ANYWHERE"}, ("key", Grade.FAIL)),
        (FakeVllm, {"model": "nonesuch"}, ("model", Grade.FAIL)),
        (lambda: FakeVllm(text="!" * 30), {}, ("model", Grade.FAIL)),
        (lambda: FakeLlama(loading=True), {}, ("server", Grade.WARN)),
        (FakeVllm, {"url": f"http://127.0.0.1:{free_port()}"}, ("server", Grade.FAIL)),
    ],
)
async def test_the_broken_link_is_named_with_a_fix(server, settings, last):
    async with server() as server, Transport() as transport:
        chat = target(**{"url": server.url, **settings})
        *before, link = checks.answers(chat, *await check_once(chat, transport))
    assert (link.name, link.grade) == last and bool(link.fix) == bool(link.grade)
    assert all(each.grade is Grade.OK for each in before)


@pytest.mark.parametrize(
    ("loads_s", "grade", "fix"),
    [
        ([], Grade.OK, ""),
        ([300], Grade.OK, ""),
        ([5, 400], Grade.WARN, "14m"),
        ([601], Grade.FAIL, "21m"),
    ],
)
def test_grace_against_the_slowest_load(loads_s, grade, fix):
    link = checks.grace(target(grace=600), loads_s)
    assert link.grade is grade and fix in link.fix


@pytest.mark.parametrize(
    ("holder", "scope", "why_not", "grade"),
    [
        ("a.service", "system", "", Grade.OK),
        ("b.service", "system", "", Grade.FAIL),
        ("a.service", "user", "", Grade.FAIL),
        ("a.service", "system", "it is a reverse proxy", Grade.WARN),
        ("docker.service", "system", "it runs containers", Grade.WARN),
    ],
)
def test_the_unit_must_own_the_port(holder, scope, why_not, grade):
    listener = Listener("127.0.0.1", 1, holder, scope, 0, "", why_not)
    assert checks.port_owner(target(unit="a.service"), "a.service", listener).grade is grade


@pytest.mark.parametrize("send", [False, True])
async def test_an_alert_is_sent_only_when_asked(send, tmp_path):
    async with HttpServer() as hook:
        hook.routes["/"] = hook.routes["/hook"] = Response({})
        urls = (f"{hook.url}/hook", f"http://127.0.0.1:{free_port()}/hook")
        notify = tuple(Receiver(type="webhook", url=url) for url in urls)
        doctor = Doctor(Settings(targets={}, state_dir=tmp_path, notify=notify), None)
        sections = dict([section async for section in doctor.examine(send=send)])
    assert [link.grade for link in sections["alerts"]] == [Grade.OK, Grade.FAIL]
    assert [request.path for request in hook.requests].count("/hook") == send
