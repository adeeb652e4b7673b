from click.testing import CliRunner

from probed.cli import cli
from tests.unit.web.fake_backend import TOKEN


def state_folder(path, url, token=TOKEN):
    path.mkdir(parents=True, exist_ok=True)
    (path / "address").write_text(f"{url}\n")
    (path / "token").write_text(f"{token}\n")
    return path


def probed(*arguments, **env):
    return CliRunner().invoke(cli, list(map(str, arguments)), env=env, catch_exceptions=False)
