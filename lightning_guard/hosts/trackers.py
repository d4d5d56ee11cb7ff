"""Findings as text in W&B and MLflow, whose clients we use only if a logger has loaded them."""

import sys
from typing import Any

from lightning_guard.findings.finding import Finding
from lightning_guard.findings.render import render, render_briefly

_LONGEST_ALERT = 4000


def send_to_tracker(logger: Any, finding: Finding, number: int) -> None:
    """Store a finding under `guard/findings/`, if the logger is W&B's or MLflow's."""
    # A resumed run has the same place in the tracker, and another id of ours.
    name = f"guard/findings/{finding.run_id}_{number:03}_{finding.check}_{finding.cause}"
    if _logs_to(logger, "wandb.sdk.wandb_run", "Run"):
        run = logger.experiment
        run.summary[name] = render(finding)  # `log` would move the run's step, or wait for the next
        if finding.severity == "error":
            title = f"lightning_guard: {finding.check}/{finding.cause}"
            run.alert(title, render_briefly(finding)[:_LONGEST_ALERT], level="ERROR")
    elif _logs_to(logger, "mlflow.tracking", "MlflowClient"):
        logger.experiment.log_text(logger.run_id, render(finding), f"{name}.txt")


def _logs_to(logger: Any, module: str, client: str) -> bool:
    if module not in sys.modules:
        return False
    return isinstance(getattr(logger, "experiment", None), getattr(sys.modules[module], client))
