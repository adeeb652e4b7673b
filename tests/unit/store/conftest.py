import pytest

from probed.store import Store


@pytest.fixture(autouse=True)
def no_runtime_folder(monkeypatch):
    monkeypatch.delenv("RUNTIME_DIRECTORY", raising=False)


@pytest.fixture
def runtime(tmp_path, monkeypatch, no_runtime_folder):
    folder = tmp_path / "run"
    folder.mkdir()
    monkeypatch.setenv("RUNTIME_DIRECTORY", str(folder))
    return folder


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
async def reopen(state):
    """Opens the store, after closing the one that it opened before."""
    stores = []

    async def reopen(**options):
        if stores:
            await stores.pop().close()
        stores.append(Store.open(state, **{"retention_s": 86400, **options}))
        return stores[0]

    yield reopen
    for store in stores:
        await store.close()
