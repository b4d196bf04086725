"""The regressors that `--model` can name."""

from rollcast.models.gp.fitting import fit_dgcn, fit_gp
from rollcast.models.regressor import Fitter

FITTERS: dict[str, Fitter] = {"dgcn": fit_dgcn, "gp": fit_gp}
