"""Which ports are contacted, what is made of their answers, and the config that results."""

from dataclasses import replace

import pytest

from probed.config.loader import load
from probed.control.port_owner import Listener, PortProcess
from probed.setup.discover import Found, examine, starter
from probed.setup.discover.candidates import Port, choose
from tests.support import fake_servers as fakes
from tests.support.ports import free_port


def port(number, line="", *, unit="x.service", parent="", host="127.0.0.1", why_not="", **more):
    fields = {"scope": "system", "uid": 0, "cgroup": f"/{unit}", "not_restartable": why_not, **more}
    return Port(
        Listener(host, number, unit, **fields), (PortProcess(line, parent),) if line else ()
    )


def at(server, line="llama-server", **options):
    return port(int(server.url.rpartition(":")[2]), line, **options)


def contacted(*ports, only=()):
    return [each.port.number for each in choose(ports, only).candidates]


def loaded(tmp_path, found):
    (tmp_path / "config.yaml").write_text(starter.config_text(found))
    return load(tmp_path / "config.yaml").targets


@pytest.mark.parametrize(
    "likely",
    [
        port(9001, "/opt/bin/llama-server -m m.gguf --port 9001"),
        port(9001, "/venv/bin/python3 -u -m vllm.entrypoints.openai.api_server --port=9001"),
        port(9001, "/venv/bin/python /venv/bin/vllm serve m --port 9001"),
        port(9001, "llama-swap --listen :9001"),
        port(9001, "ollama serve"),
        port(9001, "python3 serve.py", unit="my-llm.service"),
        port(9001, "llama-server --port 9001", parent="sh -c llama-server --port 9001"),
        port(8000, "docker-proxy", unit="docker.service", why_not="it runs containers"),
    ],
)
def test_a_port_is_contacted_for_its_process_unit_or_number(likely):
    assert contacted(likely) == [likely.number]


@pytest.mark.parametrize(
    "unlike",
    [
        port(5432, "postgres -D /var/lib/ollama"),
        port(9001, "vim llama-server.conf"),
        port(9001, "sshd", unit="run-llama.scope", why_not="it is a session"),
        port(22),
    ],
)
def test_any_other_is_not(unlike):
    assert contacted(unlike) == []
    assert choose([unlike]).not_contacted == (unlike.number,)


@pytest.mark.parametrize(
    "parent", ["/usr/bin/ollama serve", "llama-swap", "llama-server --models-dir m"]
)
def test_a_launchers_runner_is_left_to_its_launcher(parent):
    runner = port(40001, "llama-server -m x --port 40001", parent=parent)
    assert contacted(port(9001, parent), runner) == [9001]


def test_the_sockets_between_a_servers_workers_are_not_contacted():
    workers = [port(number, "VLLM::EngineCore", unit="vllm.service") for number in (40001, 40002)]
    api = port(9001, "vllm serve m --port 9001", unit="vllm.service")
    assert contacted(api, *workers) == [9001]
    assert contacted(workers[0]) == []  # while it loads, and the API is not yet up
    assert "--port 40001" in choose(workers).left_out[0].why


def test_named_ports_are_the_only_ones():
    assert contacted(port(8080), port(22), port(7), only=[7, 9]) == [7, 9]


async def test_a_named_port_needs_no_visible_socket():
    closed = free_port()
    async with fakes.FakeLlama() as server:
        discovery = await examine([], only=[at(server).number, closed])
    assert [target.unit for target in starter.targets(discovery.found).values()] == [None]
    assert [each.where for each in discovery.left_out] == [f"http://127.0.0.1:{closed}"]


def test_a_server_on_several_addresses_is_one_target():
    ports = [port(8080, host=host) for host in ("::", "192.0.2.1", "0.0.0.0")]
    assert [each.port.url for each in choose(ports).candidates] == ["http://127.0.0.1:8080"]


@pytest.mark.parametrize(
    ("fake", "kind"),
    [
        (fakes.FakeLlama, "llamacpp"),
        (fakes.FakeLlamaRouter, "llamacpp"),
        (fakes.FakeLlamaSwap, "llama-swap"),
        (fakes.FakeOllama, "ollama"),
        (fakes.FakeVllm, "vllm"),
        (fakes.FakeSglang, "sglang"),
        (fakes.FakeTgi, "tgi"),
        (fakes.FakeLmStudio, "lmstudio"),
        (fakes.FakeOpenAI, "openai"),
    ],
)
async def test_each_kind_is_recognised_and_left_undisturbed(fake, kind, tmp_path):
    async with fake(idle_s=60) as server:
        [found] = (await examine([at(server)])).found
        assert found.kind == kind
        assert server.effects == [] and server.chats == []
    target = loaded(tmp_path, [found])["x"]
    assert (target.url, target.unit) == (server.url, "x.service")
    assert not target.restart_on


@pytest.mark.parametrize(
    ("server", "options", "comment"),
    [
        (lambda: fakes.FakeVllm(api_key="secret"), {}, "# api_key_file:"),
        (fakes.FakeLlama, {"line": "llama-server --api-key secret"}, "# api_key_file:"),
        (lambda: fakes.FakeLlama(loading=True), {}, "still loading"),
        (lambda: fakes.FakeOpenAI("a", "b"), {}, "# model:"),
        (fakes.FakeLlama, {"why_not": "it runs containers"}, "never restarted: it runs containers"),
    ],
)
async def test_what_needs_the_operator_gets_a_comment(server, options, comment, tmp_path):
    async with server() as server:
        found = (await examine([at(server, **options)])).found
    text = starter.config_text(found)
    assert comment in text and "secret" not in text
    [target] = loaded(tmp_path, found).values()
    assert (target.unit is None) == ("why_not" in options)


@pytest.mark.parametrize("status", [200, 401, 404, 503])
async def test_a_web_app_on_a_usual_port_is_left_out(status, monkeypatch):
    async with fakes.FakeOpenAI() as server:
        server.routes["/v1/models"] = fakes.Response({"hello": "world"}, status)
        app = at(server, "gunicorn")
        monkeypatch.setattr("probed.setup.discover.candidates.USUAL_PORTS", {app.number})
        discovery = await examine([app])
    assert discovery.found == () and [each.where for each in discovery.left_out] == [server.url]


@pytest.mark.parametrize("gap", ["\n", "\r", "\x85", "\u2028", "\x1b[2J"])
async def test_a_models_name_stays_text(gap, tmp_path):
    async with fakes.FakeOllama(f"x{gap}dry_run: true", version=f"1{gap}listen: 80") as server:
        discovery = await examine([at(server)])
    assert all(line.isprintable() for line in starter.report(discovery))
    assert all(line.isprintable() for line in starter.config_text(discovery.found).split("\n"))
    assert list(loaded(tmp_path, discovery.found)) == ["x"]
    assert not load(tmp_path / "config.yaml").dry_run


def test_any_units_give_distinct_targets_that_load(tmp_path):
    units = ["null", "1", r"a@b\x2dc", "a:b", "-odd", "same", "same"]
    found = [Found(port=port(n + 1, unit=f"{u}.service", host="::")) for n, u in enumerate(units)]
    found.append(Found(port=port(9, unit="own.service", scope="user")))
    targets = loaded(tmp_path, found)
    assert targets == starter.targets(found)
    assert [target.unit for target in targets.values()] == [
        None if unit == "-odd" else f"{unit}.service" for unit in [*units, "own"]
    ]


@pytest.mark.parametrize(
    ("fake", "kind"),
    [
        (fakes.FakeLemonade, "lemonade"),
        (fakes.FakeLocalAi, "localai"),
        (fakes.FakeKoboldCpp, "koboldcpp"),
        (fakes.FakeImitator, "openai"),
        (fakes.FakeLmDeploy, "lmdeploy"),
        (fakes.FakeTabbyApi, "tabbyapi"),
        (fakes.FakeTransformers, "transformers"),
        (fakes.FakeTei, "tei"),
        (fakes.FakeInfinity, "infinity"),
    ],
)
async def test_a_look_alike_is_named_for_what_it_is(fake, kind):
    async with fake(idle_s=60) as server:
        [found] = (await examine([at(server)])).found
    assert (found.kind, [model.name for model in found.models]) == (kind, ["smol"])
    assert {request.method for request in server.requests} == {"GET"}


@pytest.mark.parametrize(
    ("fake", "kind"), [(fakes.FakeLemonade, "lemonade"), (fakes.FakeTransformers, "transformers")]
)
async def test_so_is_one_with_no_model_yet(fake, kind):
    async with fake() as server:
        server.models.clear()
        [found] = (await examine([at(server)])).found
    assert (found.kind, found.fault, found.models) == (kind, None, ())


@pytest.mark.parametrize("flag", ["", "--interrupt_requests false"])
async def test_llama_cpp_python_is_asked_only_with_its_interrupts_off(flag):
    async with fakes.FakeLlamaCppPython() as server:
        [found] = (await examine([at(server, f"python -m llama_cpp.server {flag}")])).found
    assert server.locked == (["/v1/models"] if flag else [])
    assert ("--interrupt_requests false" in starter.config_text([found])) == (not flag)
    assert "model: NAME" not in starter.config_text([found])


@pytest.mark.parametrize("key", [None, "secret"])
@pytest.mark.parametrize("line", ["python3 /venv/bin/litellm --config c.yaml", "python3 app.py"])
async def test_a_gateway_is_left_out(line, key):
    async with fakes.FakeLiteLlm(api_key=key) as server:
        discovery = await examine([at(server, line, unit="llm.service")])
    [left] = discovery.left_out
    assert (discovery.found, left.where) == ((), server.url)
    assert "it is a gateway" in left.why


def test_a_server_on_every_address_is_asked_over_ipv4_where_ipv6_is_switched_off():
    everywhere = port(11434, "ollama serve", host="::")
    assert everywhere.url == "http://[::1]:11434"
    assert replace(everywhere, has_ipv6=False).url == "http://127.0.0.1:11434"
