"""How long a container has waited for a CPU, which no engine reports. Reading blocks."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from probed.host import cgroups, memory, processes


class ContainerCpuWait:
    """Reads one run of a container: by its cgroup's pressure, or else by its threads."""

    def __init__(self, container_id: str, pid: int) -> None:
        self.process = self._id, self._pid = container_id, pid
        self._threads = processes.CpuWait([pid])

    def read_s(self) -> float | None:
        """A rising count of seconds. None if neither can be read."""
        if self._cgroup and (wait_s := cgroups.cpu_wait_s(self._cgroup)) is not None:
            return wait_s
        if not self._cgroups_of_pid:
            return None
        return self._threads.read_s(processes.pids_near(self._cgroup))

    @cached_property
    def _cgroup(self) -> str:
        # The shipped unit's /proc hides other users' processes, but the cgroups' names are open.
        return self._cgroups_of_pid.get("") or memory.cgroup_of_container(self._id)

    @cached_property
    def _cgroups_of_pid(self) -> dict[str, str]:
        """By controller, which is "" for v2. Empty if the pid is hidden, or another's here."""
        with suppress(OSError):
            lines = Path(f"/proc/{self._pid}/cgroup").read_text(errors="replace").splitlines()
            fields = (line.split(":", 2) for line in lines)
            return {controller: path for _, controller, path in fields if self._id in path}
        return {}
