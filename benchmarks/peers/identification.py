"""jax-sysid or SysIdentPy on one benchmark: identification.py TOOL SET TRAIN TEST...

Each is told the plant's order, which rollcast must find. Seconds include importing.
"""

import json
import sys
import time

import numpy as np

GIVEN = 50
# The states and hidden units of jax-sysid; the lags, degree and terms of SysIdentPy.
SIZES = {
    "tanks": ((2, 8), (4, 2, 12)),
    "silverbox": ((3, 10), (4, 3, 20)),
    "wiener_hammerstein": ((6, 16), (8, 2, 40)),
}


def jax_sysid(u, y, order, units, same_row=False):
    """A linear model beside two small networks, with the optimiser's settings of its manual."""
    import jax
    import jax.numpy as jnp
    from jax_sysid.models import Model
    from scipy.optimize import least_squares

    jax.config.update("jax_enable_x64", True)
    inputs, outputs, rng = u.shape[1], y.shape[1], np.random.default_rng(100)

    def moves(x, u, p):
        v = jnp.r_[x, u, 1]
        return p[0] @ v + p[1] @ jnp.tanh(p[2] @ v)

    def reads(x, u, p):
        v = jnp.r_[x, u, 1] if same_row else jnp.r_[x, 1]
        return p[3] @ v + p[4] @ jnp.tanh(p[5] @ v)

    moved_by, read_from = order + inputs + 1, order + same_row * inputs + 1
    shapes = [(order, moved_by), (order, units), (units, moved_by)]
    shapes += [(outputs, read_from), (outputs, units), (units, read_from)]
    weights = [0.1 * rng.normal(size=shape) for shape in shapes]
    weights[0] = weights[0] * min(1, (6 / order) ** 0.5) + 0.5 * np.eye(order, moved_by)  # stable
    model = Model(order, outputs, inputs, state_fcn=moves, output_fcn=reads)
    model.init(params=weights)
    model.loss(rho_x0=1e-4, rho_th=1e-6)
    model.optimization(adam_epochs=1000, lbfgs_epochs=1000, iprint=-1)
    model.fit(y, u)
    predicted = jax.jit(lambda x, u: model.predict(x, u)[0])

    def simulate(u, given):
        def errors(x):
            return np.r_[np.ravel(predicted(x, u[: len(given)]) - given), 1e-3 * x]

        return np.asarray(predicted(least_squares(errors, np.zeros(order)).x, u))[len(given) :]

    return simulate


def sysidentpy(u, y, lags, degree, terms):
    """A polynomial NARX model of one output, whose terms FROLS picks."""
    from sysidentpy.basis_function import Polynomial
    from sysidentpy.model_structure_selection import FROLS
    from sysidentpy.parameter_estimation import LeastSquares

    parts = {"basis_function": Polynomial(degree=degree), "estimator": LeastSquares()}
    xlag = lags if u.shape[1] == 1 else [list(range(1, lags + 1))] * u.shape[1]
    model = FROLS(ylag=lags, xlag=xlag, order_selection=False, n_terms=terms, **parts)
    model.fit(X=u, y=y)

    def simulate(u, given):
        first = len(given) - model.max_lag
        return model.predict(X=u[first:], y=given[first:])[model.max_lag :]

    return simulate


def read(path):
    table = np.genfromtxt(path, delimiter=",", names=True)
    return np.stack([table["u"], table["y"]])[..., None]


if __name__ == "__main__":
    began, (tool, name, train, *tests) = time.perf_counter(), sys.argv[1:]
    logged = read(train)
    mean, scale = logged.mean(axis=1, keepdims=True), logged.std(axis=1, keepdims=True)
    fit, sizes = {"jax-sysid": (jax_sysid, 0), "sysidentpy": (sysidentpy, 1)}[tool]
    simulate = fit(*(logged - mean) / scale, *SIZES[name][sizes])
    seconds, errors = time.perf_counter() - began, []
    for u, y in ((read(test) - mean) / scale for test in tests):
        misses = np.asarray(simulate(u, y[:GIVEN])) - y[GIVEN:]
        errors.append(float(scale[1, 0, 0] * np.sqrt(np.mean(misses**2))))
    print("\n" + json.dumps({"errors": errors, "seconds": seconds}))
