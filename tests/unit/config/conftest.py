import pytest

from probed.config.loader import load


@pytest.fixture
def read(tmp_path):
    """Loads a config from its text or bytes."""

    def read(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load(path)

    return read
