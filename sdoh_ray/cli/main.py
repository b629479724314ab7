"""The `sdoh` command. Each command imports what it needs when it runs, so that help is instant."""

import os
import signal
import sys

import typer

from sdoh_ray.cli import experiments, exports, features, scoring, serving, training
from sdoh_ray.errors import UserError

app = typer.Typer(
    help="Find social determinants of health in clinical notes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can show local variables, and so note text
)
for command in (
    scoring.classify,
    scoring.score,
    exports.export,
    features.featurize,
    training.train,
    training.cascade,
    experiments.evaluate,
    experiments.crossval,
    experiments.ablate,
    serving.serve,
    exports.bundle,
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a stray thread of Ray's could start an open instance
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(arguments, prog_name="sdoh")
    except UserError as error:
        _stop(str(error))
    except OSError as error:
        if error.errno is None:
            raise
        place = f": {error.filename}" if error.filename else ""
        _stop(f"{error.strerror}{place}. Mend that and run the same command again; finished work is kept.")


def _stop(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
