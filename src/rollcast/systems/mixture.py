"""The models that the logs cannot tell apart, each with its weight."""

from collections.abc import Sequence
from dataclasses import replace

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int

from rollcast.core.scaling import Scaler, Values
from rollcast.core.seeds import antithetic
from rollcast.core.storable import storable
from rollcast.data.episode import Episode
from rollcast.data.layout import Layout
from rollcast.systems.banks.model import BankModel
from rollcast.systems.posterior import Posterior, Recalibration
from rollcast.systems.same_row import as_applied

Member = Posterior | BankModel


@storable("mixture")
class Mixture(eqx.Module):
    """Each path of a forecast lives in one member.

    The first member is the *lead*, which may have no weight. Controllers are designed on it, and it
    follows any upset in a forecast's past. Every member gives the readings `as_applied`.
    """

    members: tuple[Member, ...]
    weights: Float[Values, " member"]
    readings: Scaler  # what standardises the filter banks' signals
    actions: Scaler
    history: int = eqx.field(static=True)  # the earlier steps that the banks were checked with
    surprising: Float[Values, ""]  # how far the lead must err in a past, for an upset to be sought
    # A slow error that no member has: its standard deviation, and its time constant in steps.
    drift: Float[Values, " state"]
    drift_time: Float[Values, ""]
    # The spread of the standardised gains that the logs say nothing of, for the filter banks.
    unknown_gains: Float[Values, "direction input"] | None = None
    # How much each gain varies over the logs, which is how wrong it may be beyond them.
    gain_spreads: Float[Values, "input state"] | None = None
    is_stable: bool = eqx.field(default=False, static=True)  # as far as the logs show
    feedthrough: Float[Values, "input state"] | None = None  # Dᵀ

    @property
    def lead(self) -> Posterior:
        lead = self.members[0]
        assert isinstance(lead, Posterior)
        return lead

    @property
    def layout(self) -> Layout:
        """The lead's columns, with as much history as any member takes."""
        layout = self.lead.layout
        return replace(layout, history=max(layout.history, self.history))

    def on_host(self) -> "Mixture":
        """With NumPy's arrays for JAX's, except in the members that are posteriors."""
        members = [
            own if isinstance(own, Posterior) else jax.device_get(own) for own in self.members
        ]
        return replace(jax.device_get(replace(self, members=())), members=tuple(members))

    def errors_outside(
        self, inputs: Float[np.ndarray, "window step input"], samples: int, rng: np.random.Generator
    ) -> Float[np.ndarray, "window sample step state"]:
        """Each sample's steady error under inputs that lie beyond their logged ranges."""
        n_state = self.layout.n_state
        if self.gain_spreads is None:
            return np.zeros((len(inputs), samples, inputs.shape[1], n_state))
        beyond = inputs - inputs.clip(*self.lead.logged_ranges[:, n_state:])
        gains = np.asarray(self.gain_spreads) * antithetic(rng, (samples, *self.gain_spreads.shape))
        return beyond[:, None] @ gains

    def shares(self, count: int) -> Int[np.ndarray, " member"]:
        """How many of `count` paths each member has, by the largest remainders.

        Members draw in opposite pairs, so the shares are even but for one.
        """
        exact = count // 2 * np.asarray(self.weights)
        shares = np.floor(exact).astype(int)
        shares[np.argsort(shares - exact, kind="stable")[: count // 2 - shares.sum()]] += 1
        return 2 * shares + count % 2 * (np.arange(len(shares)) == np.argmax(self.weights))


# What `fit` saves: a mixture where it chose the model, or the one model that it was asked for.
Forecaster = Posterior | Mixture


def lead_of(model: Forecaster) -> Posterior:
    return model.lead if isinstance(model, Mixture) else model


def with_recalibration(model: Forecaster, recalibration: Recalibration) -> Forecaster:
    """The model with its lead recalibrated."""
    lead = replace(lead_of(model), recalibration=recalibration)
    return (
        replace(model, members=(lead, *model.members[1:])) if isinstance(model, Mixture) else lead
    )


def alone(model: Posterior) -> Mixture:
    """A mixture of one member, whose paths need no compiling if that member's do not."""
    nothing = np.zeros(model.layout.n_state)
    return Mixture((model,), np.ones(1), *model.scalers, 0, np.array(np.inf), nothing, np.ones(()))


def feedthrough_of(model: Forecaster) -> Float[np.ndarray, "input state"] | None:
    if isinstance(model, Mixture) and model.feedthrough is not None:
        return np.asarray(model.feedthrough)
    return None


def as_its_members_read(model: Forecaster, episodes: Sequence[Episode]) -> list[Episode]:
    return as_applied(episodes, feedthrough_of(model))
