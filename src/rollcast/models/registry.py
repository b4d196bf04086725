"""The regressors that `--model` can name."""

from rollcast.models.ensemble.fitting import fit_ensemble, fit_points
from rollcast.models.gp.fitting import fit_dgcn, fit_gp
from rollcast.models.linear import fit_linear
from rollcast.models.regressor import Fitter

FITTERS: dict[str, Fitter] = {
    "dgcn": fit_dgcn,
    "gp": fit_gp,
    "ensemble": fit_ensemble,
    "point": fit_points,
    "linear": fit_linear,
}
