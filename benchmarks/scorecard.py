"""Detections, locations and false alarms on the cases in `tests/cases`, beside `detect_anomaly`.

    python benchmarks/scorecard.py

A fault is detected if the run gives an alarm with the right cause, or if `detect_anomaly` raises.
It is located if the report names the line marked `# culprit`, or for a leak the holder; cases
without either are left out of that count.
"""

import contextlib
import io
import multiprocessing
import re
import runpy
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

from workloads import bare_trainer, be_quiet

from lightning_guard import Guard, read_findings

CASES = Path(__file__).parent.parent / "tests" / "cases"


def fit(case, root, *callbacks, **monitor):
    """Train a case, and return all that it printed, warned and raised."""
    module, data, options = runpy.run_path(str(case))["build"]()
    if options.get("strategy") == "ddp":
        options["strategy"] = "ddp_fork"
    options["callbacks"] = [*options.get("callbacks", ()), *callbacks]
    with contextlib.redirect_stderr(io.StringIO()) as output, contextlib.redirect_stdout(output):
        warnings.simplefilter("always")
        try:
            bare_trainer(root, **({"max_epochs": None} | options | monitor)).fit(module, **data)
        except Exception:
            traceback.print_exc()
    return output.getvalue()


def with_guard(case, truth, line, root):
    fit(case, root, Guard())
    alarms = [f for f in read_findings(root) if f.severity != "note"]
    if truth["healthy"]:
        return bool(alarms), False
    relevant = [f for f in alarms if f.check == truth["check"] and f.cause in truth["cause"]]
    if not relevant:
        return False, False
    first = relevant[0]
    if truth["check"] == "memory":
        return True, str(truth.get("holder")) in str(first.evidence.get("holder"))
    return True, (first.file, first.line) == (str(case), line)


def with_detect_anomaly(case, truth, line, root):
    output = fit(case, root, detect_anomaly=True)
    return "returned nan values" in output, bool(re.search(rf'{case.name}", line {line}\b', output))


def judge(monitor, case, results):
    truth = runpy.run_path(str(case))["TRUTH"]
    lines = enumerate(case.read_text().splitlines(), 1)
    line = next((n for n, text in lines if text.endswith("# culprit")), None)
    with tempfile.TemporaryDirectory() as root:
        alarmed, located = monitor(case, truth, line, root)
    if truth["healthy"]:
        results.send(Counter(healthy=1, false_alarms=int(alarmed)))
    else:
        has_place = bool(truth.get("holder") if truth["check"] == "memory" else line)
        counts = {"detected": alarmed, "places": has_place, "located": located and has_place}
        results.send(Counter(faults=1, **{name: int(flag) for name, flag in counts.items()}))


def main():
    be_quiet()
    context = multiprocessing.get_context("fork")
    print(f"{'cases':10}{'monitor':16}{'detected':>12}{'located':>12}{'false alarms':>14}")
    for check in ("anomaly", "gradient", "update", "learning", "memory"):
        for name, monitor in (("Guard()", with_guard), ("detect_anomaly", with_detect_anomaly)):
            total = Counter()
            for case in sorted((CASES / check).resolve().glob("*.py")):
                ours, theirs = context.Pipe()
                (process := context.Process(target=judge, args=(monitor, case, theirs))).start()
                theirs.close()
                total.update(ours.recv())
                process.join()
            pairs = (("detected", "faults"), ("located", "places"), ("false_alarms", "healthy"))
            cells = [f"{total[count]} of {total[out_of]}" for count, out_of in pairs]
            print(f"{check:10}{name:16}{cells[0]:>12}{cells[1]:>12}{cells[2]:>14}", flush=True)


if __name__ == "__main__":
    main()
