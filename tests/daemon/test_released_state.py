"""What a released probed stored means the same to this one. Never rewrite the file; add another."""

import shutil
from pathlib import Path

from probed.config import Settings, Target
from probed.daemon.app import Daemon
from probed.daemon.host import Outside
from probed.store import Store

# As it was configured then. The daemon is never started, so nothing is asked of the URL.
TARGET = Target(name="chat", url="http://127.0.0.1:42021", restart_command=("true",))
FOR_EVER_S = 100 * 365 * 86400


async def test_the_state_of_0_1_0(tmp_path):
    shutil.copy(Path(__file__).with_name("state-0.1.0.db"), tmp_path / "probed.db")
    settings = Settings(targets={"chat": TARGET}, state_dir=tmp_path)
    store = Store.open(tmp_path, retention_s=FOR_EVER_S)
    daemon = Daemon(settings, Outside(store))
    try:
        await daemon.configure(settings)
        status = daemon.target("chat")
        assert (status.state, status.model, store.problem) == ("gave_up", "smol", None)
        assert status.baseline_tokens_per_s == 50
        assert (status.traffic.window, status.traffic.window_degenerate) == (2, 1)
        assert store.get_moment("pause", "chat") is not None
        incidents = await daemon.incidents("chat", 10)
        assert [incident.outcome for incident in incidents] == ["not_cured"] * 3
        assert (await daemon.incident(incidents[0].id)).evidence["probes"][-1]["text"] == "G" * 30
        assert {sample.cause for sample in await daemon.history("chat", 0)} == {None, "char_run"}
    finally:
        await daemon.close()
        await store.close()
