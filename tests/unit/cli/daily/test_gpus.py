import pytest

from tests.support.gpu_readings import FELL_OFF, MISMATCH, ONE_LOST, SOUND, USE, evidence
from tests.unit.cli.daily.shell import probed
from tests.unit.web.fake_backend import incident

CARD = "GPU 0000:01:00.0: NVIDIA RTX 4090, 21.0 GB of 24.0 GB used, 61 C"


def test_a_sound_gpu_takes_one_line_under_the_table(url, backend):
    backend.gpus = SOUND
    backend.change("chat", gpus=(USE,))
    assert probed("status").stdout.splitlines()[2:] == [f"{CARD}; chat holds 9.0 GB"]


@pytest.mark.parametrize("reading", [ONE_LOST, MISMATCH], ids=["lost", "mismatch"])
def test_a_fault_comes_first_although_the_target_is_healthy(url, backend, reading):
    backend.gpus = reading
    fault, advice, *_ = probed("status").stdout.splitlines()
    assert fault == f"GPU fault: {reading.faults[0].detail}"
    assert advice.startswith("  advice: Reboot")


@pytest.mark.parametrize("flags", [[], ["--markdown"]])
def test_an_incident_leads_with_the_fault_and_says_who_held_the_gpu(url, backend, flags):
    backend.records = [incident(evidence=incident().evidence | evidence(ONE_LOST))]
    shown = probed("incidents", "a1", *flags).stdout
    _, fault, advice, *_ = filter(None, shown.splitlines())
    assert FELL_OFF.detail in fault
    assert "Reboot the machine" in advice
    assert f"{CARD}, 97% busy; this server holds 9.0 GB" in shown
    assert "train.py (pid 77, container c0ffeec0ffee) holds 12.0 GB" in shown
    assert "GPU 0000:02:00.0: faulty" in shown


def test_an_incident_blames_no_sound_gpu(url, backend):
    backend.records = [incident(evidence=evidence(SOUND))]
    shown = probed("incidents", "a1").stdout
    assert CARD in shown
    assert "GPU fault" not in shown
    assert "faulty" not in shown


def test_an_incident_of_an_earlier_release_still_shows_its_gpu(url, backend):
    backend.records = [incident(evidence={"gpu": "GPU is lost", "kernel": ["NVRM: Xid 79"]})]
    assert "Kernel\n  NVRM: Xid 79\n\nGPU\n  GPU is lost" in probed("incidents", "a1").stdout
