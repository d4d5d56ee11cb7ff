"""Findings as text in W&B and MLflow, whose clients we use only if a logger has loaded them."""

import sys
from collections.abc import Iterable
from typing import Any

from lightning_guard.findings.finding import Finding
from lightning_guard.findings.outputs import Outputs
from lightning_guard.findings.render import render, render_briefly

_LONGEST_ALERT = 4000


class Trackers:
    """Sends a run's findings, apart from a pass, under `guard/findings/`."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs, self._sent = outputs, 0

    def show(self, finding: Finding, loggers: Iterable[Any]) -> None:
        if finding.cause == "verified":
            return
        self._sent += 1
        # A resumed run has the same place in the tracker, and another id of ours.
        name = f"guard/findings/{finding.run_id}_{self._sent:03}_{finding.check}_{finding.cause}"
        for logger in loggers:
            with self._outputs.tolerating(f"could not send a finding to {type(logger).__name__}"):
                if _logs_to(logger, "wandb.sdk.wandb_run", "Run"):
                    _to_wandb(logger.experiment, name, finding)
                elif _logs_to(logger, "mlflow.tracking", "MlflowClient"):
                    logger.experiment.log_text(logger.run_id, render(finding), f"{name}.txt")


def _logs_to(logger: Any, module: str, client: str) -> bool:
    if module not in sys.modules:
        return False
    return isinstance(getattr(logger, "experiment", None), getattr(sys.modules[module], client))


def _to_wandb(run: Any, name: str, finding: Finding) -> None:
    run.summary[name] = render(finding)  # `log` would move the run's step, or wait for the next
    if finding.severity == "error":
        title = f"lightning_guard: {finding.check}/{finding.cause}"
        run.alert(title, render_briefly(finding)[:_LONGEST_ALERT], level="ERROR")
