"""Do one task of a Slurm array. `--executor slurm` submits this; it is not for typing."""

from tokenmill.cli.arguments import Parser


def configure(parser: Parser) -> None:
    for name in ("output", "plan_id", "stage", "task"):
        parser.add_argument(name)


def run(**arguments: str) -> None:
    from tokenmill.pipeline.runner import run_slurm_task

    run_slurm_task(**arguments)
