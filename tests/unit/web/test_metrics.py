import math
import subprocess
import sys

from prometheus_client.parser import text_string_to_metric_families

from probed.web.metrics import FAMILIES
from tests.unit.web.fake_backend import broken, healthy


async def scrape(call):
    _, text = await call("GET", "/metrics")
    return text, {
        (sample.name.removeprefix("probed_"), *(v for _, v in sorted(sample.labels.items()))): (
            sample.value
        )
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


async def test_values(backend, call):
    backend.targets["code"] = broken("code")
    _, values = await scrape(call)
    expected = {
        ("probes_total", "", "chat", "ok"): 10,
        ("probes_total", "char_run", "code", "degenerate"): 3,
        ("state", "healthy", "code"): 0,
        ("state", "unhealthy", "code"): 1,
        ("takes_traffic", "code"): 0,
        ("first_token_seconds_bucket", "0.1", "chat"): 9,
        ("first_token_seconds_bucket", "+Inf", "chat"): 10,
        ("probe_duration_seconds_sum", "chat"): 0.9,
        ("tokens_per_second", "chat"): 42,
        ("drift_distance", "code"): math.inf,
        ("restarts_total", "restart", "chat"): 0,
        ("restarts_total", "restart", "code"): 1,
        ("holds_total", "cooldown", "code"): 1,
        ("hold", "cooldown", "code"): 1,
        ("warning", "code", "drift"): 1,
        ("reports_total", "loop", "unavailable", "code"): 2,
        ("last_probe_age_seconds", "chat"): 3,
        ("problems",): 0,
    }
    assert {key: values.get(key) for key in expected} == expected
    assert ("drift_distance", "chat") not in values


async def test_no_label_comes_from_a_server(backend, call):
    backend.targets["chat"] = broken("chat", "THEIRS", model="THEIRS", server_version="THEIRS")
    assert "THEIRS" not in (await scrape(call))[0]


async def test_a_family_rendered_in_pieces_is_whole_and_has_one_header(backend, call):
    backend.targets = {name: healthy(name) for name in [*map(str, range(150)), 'a"\\b']}
    text, values = await scrape(call)
    assert all(values["state", "healthy", name] == 1 for name in backend.targets)
    lines = text.splitlines()
    assert len(set(lines)) == len(lines)
    assert sum(line.startswith("# TYPE probed_") for line in lines) == len(FAMILIES) + 3


def test_the_server_loads_prometheus_client_only_when_scraped():
    code = "import sys, probed.web.server; print('prometheus_client' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
