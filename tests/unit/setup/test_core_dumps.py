"""Both services hold keys and users' text in memory, which a crash must not write to the disk."""

import pytest

from probed.setup.layout import shipped


@pytest.mark.parametrize("unit", ["probed", "probed-user", "probed-proxy", "probed-proxy-user"])
def test_no_service_dumps_core(unit):
    assert "LimitCORE=0" in shipped(f"{unit}.service").splitlines()
