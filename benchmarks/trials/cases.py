"""The faulty and healthy programs of `tests/cases`, in each precision."""

import runpy
from functools import partial
from itertools import islice
from pathlib import Path

from trials.judging import judge_absorbed, judge_faulty, judge_healthy
from trials.workers import Trial

CASES = Path(__file__).resolve().parents[2] / "tests" / "cases"
OWN_PRECISION = "as written"

TAKE_CPU_POINTERS = {"fused_decay_kernel", "raw_kernel_carries_nan"}
KEEP_DEVICE_TENSORS = {
    "losses_kept_with_graph",
    "val_outputs_never_cleared",
    "healthy_last_weights_kept",
    "healthy_val_outputs_cleared",
}
"""The other memory cases are about the host's memory."""
NEED_FLOAT32 = {"raw_kernel_carries_nan"}
OVERFLOW_EARLIER_IN_FLOAT16 = {
    "batchnorm_stats_poisoned",
    "log_of_softmax",
    "low_rank_covariance_cholesky",
}
"""Their bad sample passes 65504 before the line that is marked as the culprit."""


def trials(settings):
    for check in settings.size.checks:
        paths = sorted((CASES / check).glob("*.py"))
        for is_healthy, row in ((False, f"{check}: faults"), (True, f"{check}: healthy programs")):
            chosen = [path for path in paths if path.stem.startswith("healthy_") == is_healthy]
            runs = ((path, each) for path in chosen for each in precisions(path, settings))
            for path, precision in islice(runs, settings.size.cases):
                work = partial(judge, path, precision, settings)
                # Memory that an earlier trial has freed would hide the growth.
                yield Trial(row, precision, path.stem, work, needs_new_process=check == "memory")


def precisions(path, settings):
    if path.parent.name == "memory":
        return ["32-true"] * (path.stem in KEEP_DEVICE_TENSORS)
    if path.stem in TAKE_CPU_POINTERS and settings.device != "cpu":
        return []
    options = runpy.run_path(str(path))["build"]()[2]
    if "strategy" in options:
        return []
    if options.keys() & {"precision", "plugins"}:
        return [OWN_PRECISION]
    if path.stem in NEED_FLOAT32:
        return [each for each in settings.size.precisions if each == "32-true"]
    is_spared = path.stem in OVERFLOW_EARLIER_IN_FLOAT16
    return [each for each in settings.size.precisions if each != "16-mixed" or not is_spared]


def judge(path, precision, settings):
    program = runpy.run_path(str(path))

    def build():
        module, data, options = program["build"]()
        if plugins := options.pop("plugins", None):  # a scaler, for the CPU
            return (
                module,
                data,
                options | settings.trainer_options("16-mixed", plugins[0].scaler.get_scale()),
            )
        own = options.get("precision", "32-true") if precision == OWN_PRECISION else precision
        return module, data, options | settings.trainer_options(own)

    if (truth := program["TRUTH"])["healthy"]:
        return judge_healthy(build)
    if truth.get("stage") == "backward" and precision == "16-mixed":
        return judge_absorbed(build, truth["cause"])
    lines = enumerate(path.read_text().splitlines(), 1)
    line = next((number for number, text in lines if text.endswith("# culprit")), None)
    line = None if truth["check"] == "memory" else line
    return judge_faulty(build, truth["cause"], line, raises=truth.get("ends") == "exception")
