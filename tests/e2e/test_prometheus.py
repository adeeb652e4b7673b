"""/metrics, the alert rules and the dashboard, against real Prometheus."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from probed.model.units import Method
from probed.web.metrics import FAMILIES
from tests.support.gpu_readings import ONE_LOST, USE
from tests.support.ports import free_port
from tests.support.waiting import require, wait_for
from tests.unit.web.fake_backend import FakeBackend, broken, healthy, serving

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = DOCS / "examples"
GRAFANA_VARIABLES = {"$instance": ".*", "$target": ".*", "$__range": "1h", "$__rate_interval": "2m"}


def get(url):
    with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


def promtool(*arguments, stdin=None):
    require(shutil.which("promtool"), "needs promtool")
    done = subprocess.run(["promtool", *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def rules():
    return yaml.safe_load((EXAMPLES / "alerts.yml").read_text())["groups"][0]["rules"]


@pytest.fixture(scope="module")
def backend():
    backend = FakeBackend(broken("code", gpus=(USE,)), *(healthy(f"chat{n}") for n in range(30)))
    backend.gpus = ONE_LOST
    return backend


@pytest.fixture(scope="module")
def probed(backend):
    with serving(backend) as url:
        yield url


@pytest.fixture(scope="module")
def api(probed, tmp_path_factory):
    """Prometheus's API, once it has scraped probed twice with the example's config."""
    require(shutil.which("prometheus"), "needs prometheus")
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    config = yaml.safe_load((EXAMPLES / "prometheus.yml").read_text())
    config["rule_files"] = [str(EXAMPLES / name) for name in config["rule_files"]]
    config["global"] = {"evaluation_interval": "1s"}
    config["scrape_configs"][0].update(
        scrape_interval="1s", static_configs=[{"targets": [probed.removeprefix("http://")]}]
    )
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    flags = {
        "config.file": folder / "prometheus.yml",
        "storage.tsdb.path": folder / "data",
        "web.listen-address": f"127.0.0.1:{port}",
    }

    def api(route, **query):
        return json.loads(get(f"http://127.0.0.1:{port}/api/v1/{route}?{urlencode(query)}"))["data"]

    def scraped():
        try:
            return api("query", query="sum_over_time(up[5m]) >= 2")["result"]
        except OSError:
            return None

    with subprocess.Popen(["prometheus", *(f"--{k}={v}" for k, v in flags.items())]) as process:
        try:
            wait_for(scraped, what="two scrapes")
            yield api
        finally:
            process.kill()


def test_promtool_finds_nothing_wrong_with_the_metrics(probed):
    assert promtool("check", "metrics", stdin=get(f"{probed}/metrics")) == ""


def test_the_rules_pass_their_tests_and_each_has_one():
    assert "SUCCESS" in promtool("test", "rules", EXAMPLES / "alerts.test.yml")
    assert "SUCCESS" in promtool("check", "config", EXAMPLES / "prometheus.yml")
    tests = yaml.safe_load((EXAMPLES / "alerts.test.yml").read_text())["tests"]
    fired = {c["alertname"] for test in tests for c in test["alert_rule_test"] if c["exp_alerts"]}
    assert fired == {rule["alert"] for rule in rules()}


def test_the_rules_and_the_docs_name_the_real_metrics(api):
    stored = set(api("label/__name__/values"))
    assert set(re.findall(r"probed_\w+", " ".join(rule["expr"] for rule in rules()))) <= stored
    documented = (DOCS / "http.md").read_text()
    assert all(f"`probed_{family.name}" in documented for family in FAMILIES)


def test_a_broken_target_raises_its_alerts_and_a_healthy_one_none(api):
    def alerts():
        labels = (alert["labels"] for alert in api("alerts")["alerts"])
        return {(each["alertname"], each.get("target")) for each in labels}

    names = ("ModelNotRecovering", "ModelRestartHeld", "ModelWarning")
    expected = {("GpuFault", None), *((name, "code") for name in names)}
    wait_for(lambda: alerts() == expected, what="the alerts")


def test_every_query_of_the_dashboard_gives_data(api, backend):
    tally = replace(backend.targets["code"].tally, attempts={Method.RESTART: 2})
    backend.change("code", tally=tally)
    dashboard = json.loads((EXAMPLES / "grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [annotation["expr"] for annotation in dashboard["annotations"]["list"]]
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        queries.append(f'{series} and on ({label}) {{{label}!=""}}')
    for query in queries:
        filled = re.sub(r"\$\w+", lambda found: GRAFANA_VARIABLES[found[0]], query)
        wait_for(lambda query=filled: api("query", query=query)["result"], what=filled)
