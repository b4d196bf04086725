"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rollcast.cli.session import keep_to

Run = Annotated[Path, Argument(metavar="DIR", help="A run saved by fit or learn.")]
Device = Annotated[
    str | None, Option(help="cpu or gpu. Default: a GPU if JAX has one.", callback=keep_to)
]
Noise = Annotated[str | None, Option(help="smooth or independent. Default: the model's own.")]
TimeInput = Annotated[
    bool | None, Option(help="Give the policy the time. Default: if the reward reads it.")
]
Kernel = Annotated[
    str | None,
    Option(
        help="For gp: squared-exponential (default), matern-1/2, matern-3/2, matern-5/2 "
        "or rational-quadratic."
    ),
]
MaxPoints = Annotated[
    int | None, Option(help="For gp and dgcn: past this many transitions, use inducing points.")
]
Preset = Annotated[str | None, Option(help="default, or paper for the published sizes.")]
Members = Annotated[int | None, Option(help="Networks in an ensemble.  [default: 5]")]
Pooled = Annotated[
    bool | None, Option(help="Draw from an ensemble as one Gaussian, not a member for each path.")
]
ResidualKernel = Annotated[
    str | None, Option(help="mixed (default) learns a white share; pure is the paper's kernel.")
]
