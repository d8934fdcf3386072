"""One run meets cut links, a killed site, a frozen site and a killed server. Needs root.

No command is typed after it starts, apart from starting the killed machines again.
"""

import argparse
import json
import signal
import sys
import threading
import time
from pathlib import Path

from benchmarks.deployment.network import Deployment, Running, machines, sample_sites
from benchmarks.measure import machine, same_model, verdict
from fedltf.deploy.layout import ServerFolder
from fedltf.deploy.submitted import SubmittedRun

ROUNDS = 7
JOB = (
    "model.name=timm/resnet18.a1_in1k",
    *("model.input_size=64", f"finetune.rounds={ROUNDS}", "finetune.local_epochs=1"),
    *("finetune.blocks=null", "finetune.batch_size=64"),
)
_MID_REPLY_BYTES = 10e6  # Of 45 MB.


class Watch:
    """Reads the run's log as it grows, and notes when each line came."""

    def __init__(self, run: SubmittedRun) -> None:
        self.run, self.times, self.lines = run, [time.monotonic()], [""]
        self._seen = 0
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        while True:
            events = [each for each in self.run.events(follow=False) if each.kind != "tick"]
            for event in events[self._seen :]:
                self.times.append(time.monotonic())
                self.lines.append(event.plain())
                print(f"{self.times[-1] - self.times[0]:5.0f} s  {event.plain():.150}", flush=True)
            self._seen = len(events)
            time.sleep(0.2)

    def wait_for_round(self, number: int) -> None:
        while not any(f"finetune round {number}/{ROUNDS}  " in line for line in self.lines):
            if outcome := self.run.record.get("outcome"):
                raise SystemExit(f"The run has ended as {outcome}.")
            time.sleep(0.05)


def disturb(deployment: Deployment, started: dict[str, Running], watch: Watch) -> float:
    """Cause each fault in a round of its own. Return when the server was killed."""
    sites = deployment.sites
    for number, name, seconds in ((1, "north", 4), (2, "west", 180)):
        watch.wait_for_round(number)
        started[name].await_upload(_MID_REPLY_BYTES)
        print(f"*** Cutting the link of {name} for {seconds} s, in mid-reply.", flush=True)
        with sites[name].unplugged():
            time.sleep(seconds)

    watch.wait_for_round(3)
    time.sleep(3)
    print("*** Killing north, and starting it again.", flush=True)
    sites["north"].signal_all(signal.SIGKILL)
    time.sleep(1)
    deployment.start_site("north")

    watch.wait_for_round(4)
    started["south"].await_upload(_MID_REPLY_BYTES)
    print("*** Freezing south for 200 s, in mid-reply.", flush=True)  # Past Flower's 180 s.
    sites["south"].signal_all(signal.SIGSTOP)
    time.sleep(200)
    sites["south"].signal_all(signal.SIGCONT)

    watch.wait_for_round(5)
    time.sleep(3)
    print("*** Killing the server's machine, and starting it again.", flush=True)
    deployment.server.signal_all(signal.SIGKILL)
    killed = time.monotonic()
    time.sleep(1)
    deployment.start_server()
    return killed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--override", action="append", default=[], help="for both runs")
    arguments = parser.parse_args()
    out, job = arguments.out.resolve(), (*JOB, *arguments.override)
    print(machine(), flush=True)
    with machines(4) as hosts:
        deployment = Deployment(out, hosts, sample_sites(out / "images", (150, 120, 90)))
        started = deployment.start_all()
        deployment.train("run", *job, "--detach").process.wait()
        (submitted,) = SubmittedRun.all_of(ServerFolder.of(deployment.folder))
        watch = Watch(submitted)
        deployment.approve(lambda: bool(submitted.record.get("outcome")))
        killed = disturb(deployment, started, watch)
        while not submitted.record.get("outcome"):
            time.sleep(1)
        simulated = deployment.simulate("simulated", like="run")
    summary = json.loads((out / "run" / "summary.json").read_bytes())
    pairs = zip(watch.times, watch.times[1:], strict=False)
    silence = max(late - early for early, late in pairs if not early <= killed <= late)
    print(
        *summary["resumes"], f"The longest silence while the server ran: {silence:.0f} s", sep="\n"
    )
    return verdict(
        {
            "it finishes by itself": submitted.record["outcome"] == "completed",
            "every site counts in every round": summary["counted_share"] == 1,
            "it is never silent for over 30 s": silence <= 30,
            "the weights are those of an undisturbed simulation": same_model(
                out / "run", simulated
            ),
        }
    )


if __name__ == "__main__":
    sys.exit(main())
