import pytest

from probed.model.causes import Cause
from probed.model.probes import SERVER, ProbeResult, Warn
from probed.probe.failures import RecentFailures

RESULTS = {
    ".": ("m", {}),
    "x": ("m", {"cause": Cause.NAN}),
    "w": ("m", {"warnings": {Warn.CPU_FALLBACK: "on the CPU"}}),
    "s": (SERVER, {"cause": Cause.REFUSED}),
    "o": ("other", {"cause": Cause.NAN}),
}


@pytest.mark.parametrize(
    ("probes", "evidence"),
    [
        ("x..xxx", [3, 4, 5]),
        ("s.w.xxx", [4, 5, 6]),
        ("o.xoxx", [2, 3, 4, 5]),
        (".sxx", [1, 2, 3]),
        ("x.x.x.x.x.x", [2, 4, 6, 8, 10]),  # flaky
        ("x.x..", []),  # a drill
        ("x.ww", [3]),
    ],
)
def test_an_incident_holds_only_what_its_restart_rests_on(probes, evidence):
    failures = RecentFailures()
    for at, letter in enumerate(probes):
        model, fields = RESULTS[letter]
        failures.add(model, ProbeResult(at=at, **fields), at)
    assert [each.at for each in failures.behind_restart("m", -1, in_a_row=3, flaky=5)] == evidence
