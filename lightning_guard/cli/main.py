"""The `lightning-guard` command. Only the subcommands that run a Trainer import torch."""

import argparse
import os
import sys

from lightning_guard.cli.report import report

_TRAINER_COMMANDS = ("fit", "validate", "test", "predict")


def main() -> int:
    """Run the command in `sys.argv`, which is also what Lightning relaunches for each rank."""
    first = sys.argv[1] if len(sys.argv) > 1 else "--help"
    # LightningCLI also takes options, such as `--config`, before the subcommand.
    if first in _TRAINER_COMMANDS or (first.startswith("-") and first not in ("-h", "--help")):
        from lightning_guard.cli.launch import launch

        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())  # as `python -m` does, and a console script does not
        return launch()
    if first == "run":
        from lightning_guard.cli.run import run

        return run(sys.argv[2:])
    arguments = _parser().parse_args()
    return report(
        arguments.log_dir, as_json=arguments.json, html=arguments.html, fail_on=arguments.fail_on
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-guard",
        description="Run a script or a LightningModule with a Guard, or read what a run found.",
        epilog="Example: lightning-guard run --guard.memory=false train.py",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="Run a script with a Guard in every Trainer; see run --help.")
    for name in _TRAINER_COMMANDS:
        commands.add_parser(name, help=f"Run Trainer.{name}; add --help for its options.")
    reporter = commands.add_parser(
        "report",
        help="Print each run's verdict, and fail if one has failed.",
        description=(
            "Print each run's verdict, and the findings of the latest that has failed, or else "
            "of the latest."
        ),
        epilog=(
            "Exits with 1 if any run died or has an error, 2 if LOG_DIR holds no guarded run or "
            "cannot be read, else 0."
        ),
    )
    reporter.add_argument(
        "log_dir",
        metavar="LOG_DIR",
        help="A run's log directory or a parent of several, as a path or an fsspec URL.",
    )
    reporter.add_argument(
        "--fail-on",
        choices=("error", "warning"),
        default="error",
        help="The least severity that gives the exit status 1.",
    )
    reporter.add_argument("--json", action="store_true", help="Print a JSON list of the findings.")
    reporter.add_argument(
        "--html", metavar="FILE", help="Write one self-contained page with the Guard tab's views."
    )
    return parser
