"""Servers of a box behind `probed proxy`, which runs as a unit beside the daemon."""

from tests.support.ports import free_port
from tests.support.rig import http
from tests.support.waiting import wait_for

UNIT = """
    [Service]
    ExecStart=/usr/local/bin/probed proxy -c /etc/probed/config.yaml
    User=probed
"""


def behind_proxy(box, **targets):
    """Start the daemon and the proxy. Returns the daemon, and each target's URL at the proxy."""
    addresses = {name: f"127.0.0.1:{free_port()}" for name in targets}
    targets = {name: target | {"proxy": addresses[name]} for name, target in targets.items()}
    daemon = box.probed({"targets": targets})
    box.add_unit("proxy.service", UNIT)
    urls = {name: f"http://{address}" for name, address in addresses.items()}
    wait_for(lambda: all(http(f"{url}/v1/models")[0] for url in urls.values()), what="the proxy")
    return daemon, urls
