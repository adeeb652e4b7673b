"""Debian's Monit, watching a server unit in its box. It restarts the unit after 3 failures."""

from tests.support.rig import MODEL

# What an operator would write: fail on an error, an empty reply, or a run of one character.
HELLO = """
#!/bin/bash
set -o pipefail
curl -sf -m {timeout_s} {url}/v1/chat/completions -H 'Authorization: Bearer {key}' -d '{{
"model": "{model}", "temperature": 0, "max_tokens": 32,
"messages": [{{"role": "user", "content": "Say hello in one word"}}]}}' |
grep -oP '"content":"\\K([^"\\\\]|\\\\.)+' | grep -qvP '(.)\\1{{3}}' && touch /share/hello.passed
"""


def watch_health(server, *, cycle_s, timeout_s):
    request = f"protocol http request /health with timeout {timeout_s} seconds"
    check = "check host server with address 127.0.0.1"
    _start(server, cycle_s, check, f"failed port {server.port} {request}")


def watch_hello(server, *, cycle_s, timeout_s, key=""):
    script = HELLO.format(url=server.url, key=key, model=MODEL, timeout_s=timeout_s)
    server.box.write("/usr/local/bin/hello", script, 0o755)
    check = f"check program server with path /usr/local/bin/hello timeout {timeout_s} seconds"
    _start(server, cycle_s, check, "status != 0")


def hello_passed(box):
    return (box.share / "hello.passed").exists()


def _start(server, cycle_s, check, test):
    config = f"""
        set daemon {cycle_s}
        set log /share/monit.log
        {check}
            start program = "/bin/systemctl start {server.unit}"
            stop program = "/bin/systemctl stop {server.unit}"
            restart program = "/bin/systemctl restart {server.unit}"
            if {test} for 3 cycles then restart
    """
    server.box.write("/etc/monitrc", config, 0o600)
    server.box.add_unit("monit.service", "[Service]\nExecStart=monit -I -c /etc/monitrc")
