"""Try the guard on this machine's accelerator, and print a table to paste into a report.

    python benchmarks/hardware.py [--device cuda] [--only TEXT] [--verbose]

It needs torch and Lightning, and neither an installation of this package nor a network. Without an
accelerator it runs the same code on the CPU, with small models. The exit status is 1 if a trial
failed or was not reached in time.
"""

import argparse
import os
import platform
import sys
from pathlib import Path
from time import monotonic

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import lightning as L
import torch
from trials import cases, cost, kernels
from trials.settings import SIZES, Settings
from trials.workers import Status, run_all

SHARE_FOR_CORRECTNESS = 0.55
MOST_WORKERS = 6
LONGEST_REMARK = 200


def run(settings, seconds, only="", verbose=False):
    """Return each trial with its outcome. Those that are timed have the device to themselves."""
    began = monotonic()

    def chosen(trials):
        return [each for each in trials if only in f"{each.row} {each.precision} {each.name}"]

    checked, timed = (
        chosen([*kernels.trials(settings), *cases.trials(settings)]),
        chosen(cost.trials(settings)),
    )
    workers = 1 if settings.device == "cpu" else min(MOST_WORKERS, (os.cpu_count() + 1) // 2)
    deadline = began + seconds * (SHARE_FOR_CORRECTNESS if timed else 1)
    outcomes = run_all(
        [(checked, workers, deadline), (timed, 1, began + seconds)], settings.device, verbose
    )
    return list(zip(checked + timed, outcomes, strict=True))


def table(results):
    rows = {}
    for trial, outcome in results:
        rows.setdefault((trial.row, trial.precision), []).append((trial.name, outcome))
    lines = ["| Test | Precision | Passed | Remarks |", "|---|---|---|---|"]
    order = list(dict.fromkeys(row for row, _ in rows))
    for (row, precision), outcomes in sorted(
        rows.items(), key=lambda item: order.index(item[0][0])
    ):
        statuses = [outcome.status for _, outcome in outcomes if outcome.status != Status.MOOT]
        passed = f"{statuses.count(Status.PASSED)} of {len(statuses)}"
        passed = passed if set(statuses) == {Status.PASSED} else f"**{passed}**"
        lines.append(f"| {row} | {precision} | {passed} | {'; '.join(remarks(outcomes))} |")
    return "\n".join(lines)


def remarks(outcomes):
    for name, (status, remark) in outcomes:
        text = " ".join(remark.split())[:LONGEST_REMARK].replace("|", "\\|")
        if status in (Status.FAILED, Status.MOOT):
            yield f"{name} {status.value}: {text}"
        elif text:
            yield text if len(outcomes) == 1 else f"{name}: {text}"
    if late := sum(outcome.status == Status.LATE for _, outcome in outcomes):
        yield f"{late} {Status.LATE.value}"


def machine(device):
    name = f"{device} ({platform.machine()})"
    if device == "cuda":
        libraries = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        name = f"{torch.cuda.get_device_name()}, {libraries}"
    versions = f"torch {torch.__version__}, Lightning {L.__version__}"
    return f"{name}, {versions}, Python {platform.python_version()}, {platform.system()}"


def main(arguments=None):
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    devices = [*filter(present.get, present), "cpu"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=devices, default=devices[0])
    parser.add_argument("--size", choices=SIZES, help="default: full on CUDA, and otherwise small")
    parser.add_argument("--seconds", type=float, default=440, help="give up what is left by then")
    parser.add_argument("--only", default="", help="the trials with this text in their row or name")
    parser.add_argument("--verbose", action="store_true", help="show what the trials print")
    options = parser.parse_args(arguments)
    size = options.size or ("full" if options.device == "cuda" else "small")

    began, described = monotonic(), machine(options.device)
    results = run(
        Settings(options.device, SIZES[size]), options.seconds, options.only, options.verbose
    )
    if not results:
        parser.error(f"no trial has {options.only!r} in its row or name")
    print(f"{described}. Size {size}, {monotonic() - began:.0f} s.\n\n{table(results)}")
    return int(any(outcome.status in (Status.FAILED, Status.LATE) for _, outcome in results))


if __name__ == "__main__":
    sys.exit(main())
