"""The advice that follows from a server's error."""

import pytest

from probed.model.gpus import GpuCure, GpuFault, GpuFaultKind, GpuProcess
from probed.model.probes import Warn
from probed.model.server_errors import ErrorKind, ServerError
from probed.model.status import State
from probed.model.units import Hold
from probed.notify import wording
from probed.notify.alert import Kind
from tests.support.statuses import incident, status

RIVAL = GpuProcess(pid=7, name="python", unit="train.service", memory_bytes=20_000_000_000)
HOLDS = "python (pid 7, train.service) holds 20.0 GB of GPU memory"
LOST = GpuFault(kind=GpuFaultKind.LOST, detail="GPU 0 is lost", cure=GpuCure.REBOOT)


def failing(kind, state=State.UNHEALTHY, port_holder="", **fields):
    return status(state, server_error=ServerError(kind, "a user's prompt", port_holder), **fields)


@pytest.mark.parametrize("kind", ErrorKind)
def test_alerts_have_the_kind_and_never_the_line(kind):
    target = failing(kind)
    for text in (
        wording.opened(Kind.UNHEALTHY, target, 0),
        wording.crashed(target, 1),
        wording.restarted(target, incident()),
    ):
        assert text.details["error"].startswith(kind.in_words)
        assert "prompt" not in str(text)
    assert "prompt" not in repr(target.server_error)


@pytest.mark.parametrize("kind", ErrorKind)
def test_only_lack_of_gpu_memory_names_its_holders(kind):
    advice = wording.next_step(failing(kind, gpu_rivals=(RIVAL,)))
    assert advice.startswith(HOLDS) == (kind is ErrorKind.GPU_MEMORY)


def test_so_does_a_failed_load_of_which_the_log_says_nothing():
    target = status(State.HEALTHY, warnings={Warn.LOAD_FAILED: "no"}, gpu_rivals=(RIVAL,))
    assert wording.next_step(target).startswith(HOLDS)


@pytest.mark.parametrize("kind", [ErrorKind.GPU_ERROR, ErrorKind.NCCL_ERROR])
def test_a_gpu_error_points_to_the_gpus_fault(kind):
    assert "GPU 0 is lost. Reboot" in wording.next_step(failing(kind, gpu_faults=(LOST,)))
    assert "Reboot" not in wording.next_step(failing(kind))


def test_a_taken_port_names_its_holder_if_known():
    known = failing(ErrorKind.PORT_IN_USE, port_holder="old.service")
    assert wording.next_step(known).startswith("old.service holds the port")
    assert "ss -ltnp" in wording.next_step(failing(ErrorKind.PORT_IN_USE))


@pytest.mark.parametrize("state", [State.STARTING, State.RESTARTING, State.GAVE_UP])
def test_the_advice_is_there_in_every_state(state):
    held = {"hold": Hold.BUDGET, "resume": ("chat", "--refill")} if state is State.GAVE_UP else {}
    advice = wording.next_step(failing(ErrorKind.BAD_FLAG, state, **held))
    assert advice.startswith("Correct the flag")
    assert advice.endswith("--refill`") == (state is State.GAVE_UP)


def test_waiting_for_another_units_restart_is_no_fault_of_etcd():
    assert "etcd" not in wording.next_step(status(State.UNHEALTHY, hold=Hold.FLEET))
