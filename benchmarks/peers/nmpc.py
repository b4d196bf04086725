"""do-mpc with IPOPT on a learned model: nmpc.py PROBLEM.npz. It is run by ../predictive.py.

Each line that it reads is an estimate and a target, and it answers with an action and its times.
The plant has one sensor and one action. The model, the horizon, the bounds and every term of the
cost are those of rollcast's controller. These things differ:

- The action is free at every step, where rollcast's plan is straight between a few knots.
- IPOPT iterates until it converges, where rollcast takes one damped Gauss-Newton step.
- No plan can change the steps within the dead time, so they are simulated before the solve, and
  are not timed. That spares do-mpc a state for each of them. Nor is the filter timed.

IPOPT's linear solver is MUMPS, which comes with CasADi. HSL's quicker MA27 needs a licence.
"""

import json
import sys
import time
import warnings
from types import SimpleNamespace

import casadi
import numpy as np

with warnings.catch_warnings(action="ignore"):  # of its optional parts
    import do_mpc

# Without these, IPOPT drops the last solve's multipliers, and begins far from the optimum.
WARM_START = {
    "ipopt.warm_start_init_point": "yes",
    "ipopt.warm_start_bound_push": 1e-8,
    "ipopt.warm_start_mult_bound_push": 1e-8,
    "ipopt.mu_init": 1e-6,
}


def tanh_map(linear, inner, outer, values):
    values = casadi.vertcat(values, 1)
    return linear.T @ values + outer.T @ casadi.tanh(inner.T @ values)


def rebuilt(p):
    """Return the model's step and its reading, once they agree with rollcast's."""
    x, e, load = (casadi.SX.sym(name, size) for name, size in (("x", p.order), ("e", 1), ("w", 1)))
    z, channels = casadi.vertcat(x, e, load), casadi.SX.sym("u", len(p.columns))
    loaded = casadi.vertcat(x, channels + p.on_channels.T @ load)
    after = tanh_map(p.f_linear, p.f_inner, p.f_outer, loaded) + p.gain.T @ e
    sensed = tanh_map(p.h_linear, p.h_inner, p.h_outer, x) + e
    f = casadi.Function("f", [z, channels], [casadi.vertcat(after, 0, load)])
    h = casadi.Function("h", [z], [sensed * p.y_scale + p.y_mean + p.on_readings.T @ load])
    np.testing.assert_allclose(f(p.some_z.T, p.some_u.T).full().T, p.their_f, 1e-4, 1e-4)
    np.testing.assert_allclose(h(p.some_z.T).full().T, p.their_h, 1e-4, 1e-4)
    return f, h


class Nmpc:
    """Its state is the model's, and any earlier actions that a step still feels."""

    def __init__(self, p):
        self.p, (self.f, self.h) = p, rebuilt(p)
        own = p.delays[p.columns == 0]
        self.dead_time, self.lags = int(own.min()), int(np.ptp(own))
        self.mpc = mpc = do_mpc.controller.MPC(self.model())
        mpc.settings.n_horizon, mpc.settings.t_step = p.steps - self.dead_time, 1.0
        mpc.settings.store_lagr_multiplier = False
        mpc.settings.supress_ipopt_output()
        mpc.settings.nlpsol_opts |= WARM_START | {"record_time": True}
        mpc.set_objective(mterm=casadi.DM(0), lterm=casadi.DM(0))
        mpc.set_rterm(share=p.effort)
        mpc.bounds["lower", "_u", "share"], mpc.bounds["upper", "_u", "share"] = 0, 1
        self.given = mpc.get_tvp_template()
        mpc.set_tvp_fun(lambda _: self.given)
        mpc.prepare_nlp()
        mpc.nlp_obj += self.cost_of_errors()
        mpc.create_nlp()
        self.has_started = False

    def model(self):
        p, model = self.p, do_mpc.model.Model("discrete", "SX")
        x = model.set_variable("_x", "x", p.order + 1 + self.lags)
        share = model.set_variable("_u", "share")
        given = model.set_variable("_tvp", "given", 2 + len(p.columns))  # target, load, channels
        actions = casadi.vertcat(p.u_low + p.u_range * share, x[p.order + 1 :, 0])
        channels = [
            given[2 + channel] if column else actions[int(delay) - self.dead_time]
            for channel, (column, delay) in enumerate(zip(p.columns, p.delays, strict=True))
        ]
        after = self.f(casadi.vertcat(x[: p.order + 1], given[1]), casadi.vertcat(*channels))
        model.set_rhs("x", casadi.vertcat(after[:-1], actions[: self.lags, 0]))
        model.setup()
        return model

    def cost_of_errors(self):
        """Each term spans two steps, which `set_objective` cannot say."""
        p, mpc = self.p, self.mpc
        target, load = casadi.vertsplit(mpc.opt_p["_tvp", 0, "given"][:2])
        states = [
            casadi.vertcat(mpc.opt_x["_x", step, 0, -1][: p.order + 1], load)
            for step in range(mpc.settings.n_horizon + 1)
        ]
        errors = casadi.vertcat(*map(self.h, states)) - target
        led = errors[1:] + p.lead * casadi.diff(errors)
        end = casadi.vertcat(states[-1] - states[-2], errors[-2], 0)
        return p.weight * casadi.sumsqr(led) + casadi.sumsqr(p.terminal @ end)

    def step(self, mean, inputs, target, share):
        """`inputs` are standardised, and end with the present step's, which hold."""
        p, mpc, now = self.p, self.mpc, len(inputs) - 1
        rows = np.minimum(now + np.arange(p.steps + 1)[:, None] - p.delays, now)
        channels, z = inputs[rows, p.columns], mean
        for row in channels[: self.dead_time]:
            z = self.f(z, row).full().ravel()
        for step, row in enumerate(channels[self.dead_time :]):
            self.given["_tvp", step, "given"] = np.r_[target, z[-1], row]
        x = np.r_[z[:-1], inputs[now - 1 - np.arange(self.lags), 0]]
        mpc.u0 = share
        if not self.has_started:
            mpc.x0, self.has_started = x, True
            mpc.set_initial_guess()
        began = time.process_time()
        share = mpc.make_step(x[:, None])
        seconds, stats = time.process_time() - began, mpc.solver_stats
        return {
            "share": share.item(),
            "make_step": seconds,
            "solve": stats["t_proc_total"],
            "iterations": stats["iter_count"],
            "converged": stats["success"],
        }


if __name__ == "__main__":
    warnings.filterwarnings("ignore", r"\s*casadi: a numpy function", FutureWarning)
    arrays = np.load(sys.argv[1]).items()
    nmpc = Nmpc(SimpleNamespace(**{name: a if a.ndim else a.item() for name, a in arrays}))
    for line in sys.stdin:
        given = {name: np.array(value) for name, value in json.loads(line).items()}
        print(json.dumps(nmpc.step(**given)), flush=True)
