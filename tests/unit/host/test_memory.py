import pytest

from probed.control import container_state
from probed.host import memory
from probed.host.memory import MemoryUse

UNIT = "system.slice/llm.service"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "ROOT", tmp_path)
    monkeypatch.setattr(memory, "MEMINFO", tmp_path / "meminfo")

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    return write


def test_v2_counts_no_file_cache_and_takes_the_lowest_limit_above(write):
    write("cgroup.controllers", "memory")
    write(f"{UNIT}/memory.stat", "anon 300\nfile 9000\nshmem 20\nanon_thp 7\n")
    write(f"{UNIT}/memory.max", "max\n")
    write(f"{UNIT}/memory.swap.current", "5\n")
    write("system.slice/memory.max", "1000\n")
    assert memory.of_cgroup(f"/{UNIT}") == MemoryUse(320, 1000, 5)
    assert memory.of_cgroup("/system.slice/other.service") is None


def test_v1_counts_no_file_cache(write):
    stat = (
        "rss 1\ntotal_cache 9000\ntotal_rss 300\ntotal_shmem 20\nhierarchical_memory_limit 1000\n"
    )
    write(f"memory/{UNIT}/memory.stat", stat)
    assert memory.of_cgroup(f"/{UNIT}") == MemoryUse(320, 1000)


@pytest.mark.parametrize(("limit", "room"), [(1000, 700), (10**9, 2048), (200, 0)])
def test_the_room_ends_at_the_limit_or_the_boxs(write, limit, room):
    write("meminfo", "MemFree:  1 kB\nMemAvailable:    2 kB\n")
    assert memory.room(MemoryUse(300, limit)) == room


@pytest.mark.parametrize("name", ["docker/abc", "system.slice/docker-abc.scope", "p/libpod-abc"])
def test_a_containers_cgroup_is_found_by_its_id(write, name):
    write("cgroup.controllers", "memory")
    write("a/libpod-conmon-abc.scope/memory.stat", "")
    write(f"{name}/memory.stat", "")
    assert memory.cgroup_of_container("abc") == f"/{name}"


def test_dockers_own_figures_leave_out_the_file_cache():
    stats = {"usage": 9300, "limit": 10_000, "stats": {"anon": 300, "file": 9000, "shmem": "x"}}
    container_id, stat, limit = container_state.memory({"id": "abc", "memory_stats": stats})
    assert (container_id, memory.of_stat(stat).own, limit) == ("abc", 300, 10_000)
