"""State-space equations as a model of a system: an estimator, and systems drawn whole."""

from dataclasses import replace
from operator import itemgetter
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollcast.core.padding import padded_size
from rollcast.core.protocols import System, Window
from rollcast.core.scaling import Frame, Scaler, wrap
from rollcast.core.seeds import key_from
from rollcast.core.settings import Noise
from rollcast.core.storable import storable
from rollcast.data.windows import Windows
from rollcast.models.ensemble.residuals import ResidualFunctions, ResidualKernel
from rollcast.models.features import acting
from rollcast.models.learned import Affine, Learned, Linearised, in_units
from rollcast.models.regressor import Marginal
from rollcast.models.replay import replay
from rollcast.models.statespace.equations import Belief, Equations, times

BATCH = 32
SETTLING = 200  # steps in which a given point is taken to have held


@storable("state-space")
class StateSpace(Learned):
    """Each member has coordinates of its own, and so an estimator of its own."""

    members: Equations  # the fits, the best first; then draws from their posteriors
    fits: int = eqx.field(static=True)
    readings: Scaler
    actions: Scaler
    ranges: Float[Array, "2 state"]  # of the sensors, standardised
    curvature: Float[Array, " state"]  # the size of what the units add to a step, standardised
    kernel: ResidualKernel | None = None  # of the errors, if they are a smooth function

    @property
    def is_linear(self) -> bool:
        return not self.members.transition.inner.size

    def estimate(self, past: Window) -> Window:
        """NaN is no reading, or an unknown action. Nothing is inferred before the first reading."""
        layout, steps = self.layout, past.actions.shape[1]
        early = ((0, 0), (layout.span + 1, 0), (0, 0))
        actions = jnp.pad(past.actions, early, constant_values=jnp.nan)
        waiting = jnp.cumsum(~jnp.isnan(past.states).all(axis=2), axis=1) == 0
        waiting = jnp.pad(waiting[:, :-1], ((0, 0), (1, 0)), constant_values=True)
        first = jax.vmap(Equations.before_any_reading)(self.members)

        def one(*rows: Any) -> Belief:
            def step(belief: Belief, row: Any) -> tuple[Belief, None]:
                moved = self._predicted(belief, row[0])
                belief = jax.tree.map(lambda a, b: jnp.where(row[2], a, b), first, moved)
                return self._corrected(belief, row[1]), None

            return jax.lax.scan(step, first, rows)[0]

        belief = jax.vmap(one)(acting(layout, actions, steps + 1), past.states, waiting)
        states = jnp.pad(past.states, early, constant_values=jnp.nan)[:, -layout.span - 1 :]
        return Window(states, actions[:, actions.shape[1] - layout.span :], belief)

    def updated(
        self,
        estimate: Window,
        action: Float[Array, "batch action"],
        reading: Float[Array, "batch state"],
    ) -> Window:
        belief = jax.vmap(self._predicted)(estimate.hidden, self.acting(estimate, action))
        return estimate.push(action, reading, jax.vmap(self._corrected)(belief, reading))

    def predict(self, window: Window, action: Float[Array, "batch action"]) -> Marginal:
        def moments(member: Equations, belief: Belief) -> tuple[Array, Array]:
            by_z = member.sensitivity(belief.mean)
            return member.reading(belief.mean), jnp.sum(by_z * times(by_z, belief.covariance), 1)

        belief = jax.vmap(self._predicted)(window.hidden, self.acting(window, action))
        means, variances = jax.vmap(jax.vmap(moments), (None, 0))(self.members, belief)
        means, squared = jnp.clip(means, *self.ranges), self.readings.scale**2
        mean = self.readings.restore(means.mean(axis=1))
        return Marginal(mean, means.var(axis=1) * squared, variances.mean(axis=1) * squared)

    def draw(self, key: PRNGKeyArray, count: int, noise: Noise) -> System:
        """Under independent noise a path has one of the fits, as its state must, and no draw."""
        own_key, function_key, drift_key = jax.random.split(key, 3)
        size = self.members.order + self.layout.n_state + self.layout.n_action
        normal = jax.random.normal(own_key, (count, size + 1), self.ranges.dtype)
        first, end, residuals = 0, self.fits, None
        if noise == "smooth":
            first, end = self.fits, len(self.members.root)
            residuals = None if self.kernel is None else self.kernel.draw(function_key, count)
        # Rows take the members in turn, from a random one, so any count of rows is unbiased.
        turn = ((end - first) * jax.scipy.special.ndtr(normal[0, -1])).astype(int)
        member = first + (turn + jnp.arange(count)) % (end - first)
        own = jax.tree.map(itemgetter(member), self.members)
        if self.recalibration is not None:
            own = replace(own, gain=self.recalibration.spread[:, None] * own.gain)
        slopes = None if self.drift is None else self.drift.slopes(drift_key, count)
        return DrawnStateSpace(self, own, member, normal[:, :-1], residuals, slopes)

    def rescaled(self, frame: Frame) -> "StateSpace":
        parts = np.asarray(self.readings.mean) - frame.centre, self.readings.scale
        readings = Scaler(*in_units(parts, np.array(frame.scale)))
        return replace(super().rescaled(frame), readings=readings)

    def nonlinearity(self, transitions: Windows) -> Float[np.ndarray, " state"]:
        return np.asarray(self.curvature) * np.asarray(self.readings.scale)

    def paths(
        self,
        past: Windows,
        planned: Float[np.ndarray, "window step action"],
        samples: int,
        noise: Noise,
        rng: np.random.Generator,
    ) -> Float[np.ndarray, "window sample step state"]:
        each = np.repeat(np.arange(len(past)), samples)
        start = jax.tree.map(
            lambda leaf: jax.device_put(np.asarray(leaf)[each]), self.believed(past)
        )
        paths = replay(self, start, jax.device_put(planned[each]), noise, key_from(rng))
        return np.array(paths).reshape(len(past), samples, -1, self.layout.n_state)

    def linearised(
        self, state: Float[np.ndarray, " state"], action: Float[np.ndarray, " action"], count: int
    ) -> Linearised:
        """At the logs' mean state; or where the estimator comes to, when another point has held."""
        model, n = jax.device_get(self), self.members.order
        x, u = np.zeros((len(self.members.root), n)), model.actions.on_host(action)
        is_usual = np.array_equal(np.r_[state, action], np.hstack(self.usual)[0])
        if self.members.transition.inner.size and not is_usual:
            rows = SETTLING + self.layout.span
            held = np.tile(state, (1, rows + 1, 1)), np.tile(action, (1, rows, 1))
            x = np.asarray(self.believed(Windows(*held, np.zeros(1, int))).hidden.mean)[0, :, :n]
        parts, kept = [], n if count else self.layout.order  # no action moves a nominal load
        for index in np.resize(np.arange(self.fits, len(x)), count) if count else [0]:
            own = jax.tree.map(itemgetter(index), model.members)
            moves, reads = (
                own.transition.slopes(np.append(x[index], u)),
                own.sensors.slopes(x[index]),
            )
            a, b = moves[:kept, :kept].T, moves[n:, :kept].T / model.actions.scale
            parts.append((a, b, (reads[:kept] * model.readings.scale).T))
        return Linearised(*map(np.array, zip(*parts, strict=True)))

    def affine(
        self, state: Float[np.ndarray, " state"], action: Float[np.ndarray, " action"]
    ) -> Affine:
        """Of the best fit. Its state ends with the sensors' noise."""
        model = jax.device_get(self)
        own, (n, m) = jax.tree.map(itemgetter(0), model.members), (self.members.order, len(state))
        y, u, x = model.readings.on_host(state), model.actions.on_host(action), np.zeros(n)
        is_plant = np.arange(n) < self.layout.order
        for _ in range(20):  # Gauss–Newton, to the state that comes nearest to resting there
            moves, reads = own.transition.slopes(np.append(x, u)), own.sensors.slopes(x)
            misfit = np.r_[own.transition(np.append(x, u)) - x, own.sensors(x) - y]
            slopes = np.c_[moves[:n] - np.eye(n), reads].T * is_plant
            x = np.clip(x - 0.5 * np.linalg.lstsq(slopes, misfit, 1e-4)[0], -3, 3)
        moves, reads = own.transition.slopes(np.append(x, u)), own.sensors.slopes(x)
        return Affine(
            a=np.pad(np.r_[moves[:n], own.gain].T, ((0, m), (0, 0))),
            b=np.pad(moves[n:].T / model.actions.scale, ((0, m), (0, 0))),
            c=(np.r_[reads, np.eye(m)] * model.readings.scale).T,
            offset=np.pad(own.transition(np.append(x, u)) - x, (0, m)),
            reading=own.sensors(x) * model.readings.scale + model.readings.mean,
            noise=np.pad(own.root, ((n, 0), (0, 0))),
        )

    def acting(self, window: Window, action: Float[Array, "batch action"]) -> Array:
        return jnp.asarray(acting(self.layout, jnp.hstack([window.actions, action[:, None]]), 1))[
            :, 0
        ]

    def believed(self, past: Windows) -> Window:
        """In batches of one shape; a single past is padded to one of a few lengths."""
        rows, size = past.states.shape[1], 1 if len(past) == 1 else BATCH
        widths = (0, 0), (padded_size(rows, 32) - rows if size == 1 else 0, 0), (0, 0)
        parts = [np.pad(one, widths, constant_values=np.nan) for one in (past.states, past.actions)]
        batches = np.resize(np.arange(len(past)), (-(-len(past) // size), size))
        plain = replace(self, recalibration=None, kernel=None)
        each = [
            _estimate(plain, Window(*jax.device_put([one[i] for one in parts]))) for i in batches
        ]
        return jax.device_put(jax.tree.map(lambda *all: np.concatenate(all)[: len(past)], *each))

    def _predicted(self, belief: Belief, action: Float[Array, " action"]) -> Belief:
        unknown, u = jnp.isnan(action), jnp.nan_to_num(self.actions.standardise(action))
        return jax.vmap(Equations.predicted, (0, 0, None, None))(
            self.members, belief, u, unknown.astype(u.dtype)
        )

    def _corrected(self, belief: Belief, reading: Float[Array, " state"]) -> Belief:
        seen, scale = ~jnp.isnan(reading), self.readings.scale
        y = jnp.nan_to_num(self.readings.standardise(reading))
        pinned = (y >= self.ranges[1] - 1e-6).astype(y.dtype) - (y <= self.ranges[0] + 1e-6)

        def one(member: Equations, belief: Belief) -> Belief:
            error = wrap((y - member.reading(belief.mean)) * scale, self.layout.turns) / scale
            return member.corrected(belief, jnp.asarray(error), seen.astype(y.dtype), pinned)[0]

        return jax.vmap(one)(self.members, belief)


_estimate = eqx.filter_jit(StateSpace.estimate)


class DrawnStateSpace(System):
    model: StateSpace
    equations: Equations  # each row's own
    member: Int[Array, " batch"]
    normal: Float[Array, "batch _"]  # for the first state, and for unknown earlier actions
    residuals: ResidualFunctions | None
    slopes: Float[Array, "batch input state"] | None  # of the drift

    def start(self, estimate: Window) -> Window:
        model, rows = self.model, jnp.arange(len(self.member))
        mean, covariance = (leaf[rows, self.member] for leaf in estimate.hidden)
        for_state, for_actions = jnp.split(self.normal, [mean.shape[1]], axis=1)
        variances, directions = jnp.linalg.eigh(covariance)
        z = mean + jax.vmap(times)(for_state * jnp.sqrt(jnp.maximum(variances, 0)), directions.mT)
        read = model.readings.restore(jax.vmap(Equations.reading)(self.equations, z))
        states = jnp.where(jnp.isnan(estimate.states), read[:, None], estimate.states)
        guess = model.actions.restore(for_actions)[:, None]
        return Window(states, jnp.where(jnp.isnan(estimate.actions), guess, estimate.actions), z)

    def step(
        self,
        window: Window,
        action: Float[Array, "batch action"],
        white: Float[Array, "batch state"],
    ) -> tuple[Float[Array, "batch state"], Float[Array, "batch z"]]:
        model, own, inputs = self.model, self.equations, self.model.standardised(window, action)
        u = model.actions.standardise(model.acting(window, action))
        x = jax.vmap(Equations.moved)(own, window.hidden, u)
        if model.drift is not None and self.slopes is not None:
            # Along the states that each sensor reads.
            reads = own.sensors.linear[:, : model.layout.order].mT
            change = model.drift.change(inputs, self.slopes) / model.readings.scale
            change = jax.vmap(times)(change / (jnp.sum(reads**2, axis=2) + 0.1), reads)
            x = x.at[:, : model.layout.order].add(change)
        if self.residuals is not None:
            white = self.residuals(inputs, white).astype(x.dtype)
        z = jnp.hstack([x, jax.vmap(times)(white, own.root.mT)])
        reading = model.readings.restore(
            jnp.clip(jax.vmap(Equations.reading)(own, z), *model.ranges)
        )
        if model.layout.angles:  # they go on from the last reading
            reading = window.state + wrap(reading - window.state, model.layout.turns)
        return reading, z
