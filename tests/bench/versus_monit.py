"""Nine scenarios on real llama-server under real systemd, watched by probed and by Monit.

    sudo .venv/bin/python -m tests.bench.versus_monit [--runs N] [WATCHER ...]

Every watcher checks each 2 s, waits 3 s for an answer, and restarts after 3 failures.
"""

import argparse
import time
from random import Random
from statistics import median

from tests.support import monit
from tests.support.box import Box
from tests.support.users import Turn

GARBAGE = ("nan", "zero", "loop", "salad", "invert")
FAULTS = (*GARBAGE, "SIGSTOP")
HEALTHY = ("long turn", "operator's stop", "rotated key")
KEY = "the-first-key"
WARM_UP_S = 6, 16  # the fault comes between these, while probed is still learning
WATCH_S = 25
CYCLE_S, TIMEOUT_S = 2, 3


def monit_health(box, llama):
    monit.watch_health(llama, cycle_s=CYCLE_S, timeout_s=TIMEOUT_S)


def monit_hello(box, llama):
    monit.watch_hello(llama, cycle_s=CYCLE_S, timeout_s=TIMEOUT_S, key=KEY)


def probed(box, llama):
    timing = {"interval": "2s", "timeout": "3s", "failure_threshold": 3, "retry_interval": "500ms"}
    box.probed({"targets": {"chat": llama.target(api_key_env="KEY", **timing)}}, env={"KEY": KEY})


WATCHERS = {"monit-health": monit_health, "monit-hello": monit_hello, "probed": probed}


def happen(scenario, box, llama):
    """Returns the user's turn, if there is one."""
    if scenario in GARBAGE:
        llama.corrupt(scenario)
    elif scenario == "SIGSTOP":
        llama.systemctl("kill", "--signal=STOP")
    elif scenario == "long turn":
        return Turn(llama.url, tokens=1900, key=KEY)
    elif scenario == "operator's stop":
        llama.systemctl("stop")
    else:
        (box.share / "key").write_text("the-second-key")
        llama.systemctl("restart")
    return None


def restart_time(watcher, scenario, rng):
    """Seconds from the event until the watcher began a restart, or None if it did not."""
    with Box() as box:
        (box.share / "key").write_text(KEY)
        llama = box.llama("--api-key-file", "/share/key")
        WATCHERS[watcher](box, llama)
        time.sleep(rng.uniform(*WARM_UP_S))
        assert llama.starts == 1, f"{watcher} restarted a healthy server"
        turn = happen(scenario, box, llama)
        began, starts = time.monotonic(), llama.starts
        while llama.starts == starts and time.monotonic() < began + WATCH_S:
            time.sleep(0.05)
        if llama.starts == starts:
            assert turn is None or turn.running, "the turn was too short to be a test"
            return None
        edge = "InactiveExit" if scenario == "operator's stop" else "ActiveExit"
        return int(llama.show(f"{edge}TimestampMonotonic")) / 1e6 - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("watchers", nargs="*", default=list(WATCHERS), metavar="WATCHER")
    parser.add_argument("--runs", type=int, default=3, help="of each fault that is restarted")
    parser.add_argument(
        "--scenario", action="append", choices=FAULTS + HEALTHY, help="default: each"
    )
    args = parser.parse_args()
    scenarios = args.scenario or FAULTS + HEALTHY
    for watcher in args.watchers:
        right, times = 0, {}
        for scenario in scenarios:
            rng = Random(scenario)  # the same moments for every watcher
            runs = [restart_time(watcher, scenario, rng)]
            if scenario in FAULTS and runs[0] is not None:
                runs += [restart_time(watcher, scenario, rng) for _ in range(args.runs - 1)]
                times[scenario] = [run for run in runs if run is not None]
            correct = all((run is not None) == (scenario in FAULTS) for run in runs)
            right += correct
            shown = ", ".join("no restart" if run is None else f"{run:.1f} s" for run in runs)
            print(
                f"{watcher:13} {scenario:16} {'right' if correct else 'WRONG'}  {shown}", flush=True
            )
        print(f"{watcher:13} {right} of {len(scenarios)} right")
        for kind, faults in (("garbage", GARBAGE), ("a hang", ["SIGSTOP"])):
            if runs := [run for scenario in faults for run in times.get(scenario, ())]:
                print(f"{watcher:13} {kind}: {median(runs):.1f} s, the median of {len(runs)}")


if __name__ == "__main__":
    main()
