"""The kinds of model that `fit` and `learn` choose among.

A new kind is one file and one line here. A file outside the package may append to the list when
it is imported. Of models that the logs cannot tell apart, the race takes the earliest as its lead.
"""

from rollcast.identification.banks import candidates as banks
from rollcast.identification.lag_candidates import (
    CurvedLagModel,
    GivenLagModel,
    LinearLagModel,
    ShortLogModel,
)
from rollcast.identification.physics.identification import UsersEquations
from rollcast.identification.race import Candidate
from rollcast.identification.statespace.candidates import (
    Hammerstein,
    LinearStateSpace,
    NeuralStateSpace,
)
from rollcast.identification.trials import GrowingEnsemble, RegressorOnTrials

CANDIDATES: list[Candidate] = [
    UsersEquations(),
    # A state-space model goes before a lag model, because it tells the noise from the plant.
    LinearStateSpace(scouts=[banks.LOW_ORDER_SUBSPACE]),
    LinearLagModel(),
    banks.LOW_ORDER_SUBSPACE,
    Hammerstein(scouts=[banks.INPUT_CURVES]),
    NeuralStateSpace(
        scouts=[banks.INPUT_CURVES, banks.NARX, banks.WIENER, banks.DRY_FRICTION, banks.PIPE]
    ),
    banks.HIGH_ORDER_SUBSPACE,
    CurvedLagModel("gp", scouts=[banks.NARX, banks.INPUT_CURVES], most_steps=300),
    CurvedLagModel("ensemble", scouts=[banks.NARX, banks.INPUT_CURVES]),
    banks.ARX,
    banks.OUTPUT_ERROR,
    banks.INTEGRATING,
    banks.DRIFTING,
    banks.TRANSFER_MATRIX,
    banks.INPUT_CURVES,
    banks.WIENER,
    banks.NARX,
    banks.DRY_FRICTION,
    banks.STICKING_VALVE,
    banks.PIPE,
    ShortLogModel(),
    GivenLagModel(),
    RegressorOnTrials(),
    GrowingEnsemble(),
]


def model_names() -> list[str]:
    """Returns the values that the setting `model` may take."""
    return list(dict.fromkeys(model for candidate in CANDIDATES for model in candidate.models))
