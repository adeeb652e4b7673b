import os
import subprocess
import sys


def test_the_demo_breaks_a_server_and_heals_it(tmp_path):
    # With no user bus in reach, it uses a child process.
    env = {"PATH": os.environ["PATH"], "XDG_RUNTIME_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-m", "probed", "demo"], env=env, capture_output=True)
    story = done.stdout.decode()
    assert (done.returncode, done.stderr) == (0, b""), story
    moments = ["a child process", "healthy", "still says 200", "restarting", "ok again", "Healed"]
    assert sorted(moments, key=story.index) == moments
