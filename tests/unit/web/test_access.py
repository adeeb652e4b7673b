import stat

import pytest

from probed.text import redact
from probed.web.access import load_token
from tests.unit.web.fake_backend import AUTH, TOKEN, broken, incident

ACTIONS = ("pause", "resume", "probe", "rebaseline")
WRITES = (
    ("POST", "/targets/chat/turns"),
    ("PUT", "/targets/chat/turns/1"),
    ("DELETE", "/targets/chat/turns/1"),
    ("POST", "/targets/chat/replies"),
    *(("POST", f"/targets/chat/{action}") for action in ACTIONS),
)
TEXT_ROUTES = ("/status", "/status/chat", "/incidents", "/incidents/a1")
READS = (*TEXT_ROUTES, "/", "/metrics", "/health", "/health/chat", "/history/chat")


@pytest.mark.parametrize("action", ACTIONS)
async def test_operator_actions_need_the_token(backend, call, action):
    path = f"/targets/chat/{action}"
    for wrong in ("", "Bearer", "Bearer wrong", "Bearer é", f"Basic {TOKEN}", f"Bearer {TOKEN}x"):
        assert (await call("POST", path, headers={"Authorization": wrong}))[0] == 401
    assert (await call("POST", f"{path}?token={TOKEN}"))[0] == 401
    assert not backend.calls
    assert (await call("POST", path, headers=AUTH))[0] == 200
    assert backend.calls[0][:2] == (action, "chat")


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "https://example.org"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}],
)
async def test_a_web_page_cannot_write(backend, call, headers):
    for method, path in WRITES:
        assert (await call(method, path, headers=headers, data="{}"))[0] == 403
    assert not backend.calls
    await call("GET", "/status", headers=headers)
    assert "Access-Control-Allow-Origin" not in call.headers


@pytest.mark.parametrize(
    "host", ["example.org", "example.org:9741", "127.0.0.1.example.org", "localhost.example.org"]
)
async def test_a_rebound_name_cannot_read(call, host):
    for path in READS:
        assert (await call("GET", path, headers={"Host": host}))[0] == 403
    assert (await call("GET", "/status", headers={"Host": host, **AUTH}))[0] == 200


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:1", "[::1]:9741", "127.0.0.2:80"])
async def test_local_names_can_read(call, host):
    assert (await call("GET", "/status", headers={"Host": host}))[0] == 200


async def test_curl_needs_no_content_type(call):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    answer = await call("POST", "/targets/chat/replies", data='{"text": "a&b=c"}', headers=headers)
    assert answer[1]["outcome"] == "ok"


@pytest.mark.parametrize("request_line", ["OPTIONS /health/chat", "GET /health", "GET /status"])
async def test_http_1_0_needs_no_host(call, request_line):
    reader, _ = await call.connect(f"{request_line} HTTP/1.0\r\n\r\n".encode())
    assert (await reader.read()).startswith(b"HTTP/1.0 200")


async def test_off_loopback_every_write_needs_the_token(backend, serve):
    call = await serve("0.0.0.0")
    for method, path in WRITES:
        assert (await call(method, path))[0] == 401
    assert not backend.calls
    assert (await call("POST", "/targets/chat/turns", headers=AUTH))[0] == 200


async def test_off_loopback_model_text_needs_the_token(backend, serve):
    backend.targets["chat"] = broken("chat", "PRIVATE")
    backend.records = [incident(said="PRIVATE")]
    backend.problems = ("a receiver refused PRIVATE",)
    call = await serve("0.0.0.0")
    for path in TEXT_ROUTES:
        assert "PRIVATE" in str(await call("GET", path, headers=AUTH))
    for path in READS:
        status, answer = await call("GET", path, headers={"Host": "gpu1.example.org"})
        assert status in (200, 503)
        assert "PRIVATE" not in str(answer)
    _, status = await call("GET", "/status", headers={"Authorization": "Bearer wrong"})
    assert status["text_hidden"]
    assert len(status["problems"]) == 1
    assert status["targets"]["chat"]["cause"] == "char_run"


def test_the_token_is_private_kept_and_redacted(tmp_path):
    token = load_token(tmp_path / "new")
    assert stat.S_IMODE((tmp_path / "new/token").stat().st_mode) == 0o600
    assert (tmp_path / "new/token").read_text().strip() == token == load_token(tmp_path / "new")
    assert token not in redact(f"it is {token}")


@pytest.mark.parametrize(
    ("content", "mode"), [(b"", 0o600), (b"\xff" * 40, 0o600), (b"a" * 40, 0o644)]
)
def test_an_unusable_or_exposed_token_is_replaced(tmp_path, content, mode):
    (tmp_path / "token").write_bytes(content)
    (tmp_path / "token").chmod(mode)
    token = load_token(tmp_path)
    assert len(token) > 40
    assert (tmp_path / "token").read_text().strip() == token
    assert stat.S_IMODE((tmp_path / "token").stat().st_mode) == 0o600


def test_a_disk_that_refuses_still_gives_a_token(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert len(load_token(tmp_path / "file/state")) > 40
    assert "cannot write" in caplog.text
