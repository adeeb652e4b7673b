"""`doctor` and `check` find whether a real llama-server's unit holds the stand-in GPU."""

import json

import pytest

from tests.support.nvml import GB, LOST, Card, StandInNvml
from tests.support.own_network import lone_box

CONFIG = "/etc/probed/config.yaml"


@pytest.fixture(scope="module")
def box():
    with lone_box() as box:
        box.llama_unit = box.llama()
        yield box


@pytest.mark.parametrize("named", [True, False], ids=["by its unit", "by its port"])
def test_require_gpu_and_a_lost_gpu(box, named):
    def run(command, library="/share/nvml"):
        done = box.run("probed", command, check=False, env={"LD_LIBRARY_PATH": library})
        return done.returncode, done.stdout

    target = box.llama_unit.target(require_gpu=True)
    unit = target["unit"] if named else target.pop("unit")
    box.write(CONFIG, json.dumps({"targets": {"chat": target}}))
    pid = int(box.run("systemctl", "show", "--value", "-p", "MainPID", unit).stdout)
    nvml = StandInNvml(box.share / "nvml")

    nvml.set(Card(processes={pid: GB}))
    code, said = run("check")
    assert code == 0 and "require_gpu" not in said
    assert "require_gpu" not in run("doctor")[1]

    nvml.set(Card(processes={1: GB}))
    for library in ("/share/nvml", ""):
        code, said = run("check", library)
        assert code == 1 and "warning cpu_fallback" in said
    assert "holds no memory on any NVIDIA or AMD GPU" in run("doctor")[1]

    nvml.set(Card(error=LOST))
    code, said = run("doctor")
    assert code == 2 and "FAIL  gpu" in said
