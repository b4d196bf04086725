"""The base class of every control law."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Generic

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree
from typing_extensions import TypeVar

from rollcast.core.protocols import SetPoint, Step, Window
from rollcast.core.scaling import Values
from rollcast.estimation.estimator import Estimator
from rollcast.tasks.goal import Goal
from rollcast.tasks.limits import Limits

# Code that only passes a memory on, as the simulator does, leaves the parameter out.
Memory = TypeVar("Memory", default=PyTree)


class Controller(eqx.Module, Generic[Memory]):
    """A control law: (action, next memory) = act(memory, window, set point, step).

    A subclass needs only `act`. One that carries something from step to step also names the type
    of that memory and gives its first value in `initial_memory`; one that does not extends
    `Controller[None]`. The same code then runs in the simulator, on the plant and in each export.
    This is an integral controller, for a plant with one action for each state:

        class Integral(NamedTuple):
            action: Float[Array, "*batch action"]

        @storable("integral")
        class IntegralController(Controller[Integral]):
            aim: Goal
            gain: Float[Array, " action"]

            @property
            def goal(self):
                return self.aim

            def initial_memory(self, window):
                return Integral(self.resting(window.state, None))

            def act(self, memory, window, set_point, step):
                target = self.aim.ahead(window, set_point, step, [0])[..., 0, :]
                action = actuate(memory.action + self.gain * (target - window.state), self.bounds)
                return action, Integral(action)

            def with_applied(self, memory, action):
                return Integral(action)

            @property
            def tracks_the_actuator(self):
                return True

    Units. Readings, set points and targets are scaled: (value − centre) / scale in the task's
    `Frame`, with angles in radians. Actions, `bounds` and signals are in their physical units.
    Time is counted in model steps.

    Shapes. Every argument but `step` may have leading batch axes: one in the simulator, and none
    on the plant. So index from the right, as in `window.states[..., -1, :]`.

    Fields. They are float32 arrays (see `core.trees.cast`), other storable modules, or tuples of
    those. What fixes a shape, such as a dead time, is an `eqx.field(static=True)`. `@storable`
    lets a run save them. A policy search trains every array that `act` reads, unless it reads it
    through `jax.lax.stop_gradient`.

    Memory. It is a float32 array, or a named tuple of them, whose shapes never change.

    Export. `export` traces these methods with JAX, and writes the result as code of fixed work.
    It can write arithmetic, the functions of C's math.h, matrix products, reductions, `where`,
    `clip` and `interp`; slices, `concatenate` and indices, even those that depend on a reading;
    `lax.cond`; and `lax.scan` or a loop of fixed length, which stays a loop. It refuses a sort, a
    factorisation or a solve of values that vary, random numbers, a callback, and a loop whose
    length varies. So solve equations when the controller is designed. The error names the
    primitive that is missing, and `export/primitives.py` is where one is added.
    Python's `if` may test a static field, but not an array.

    Attributes:
        bounds: The lowest and the highest value of each action. It is given by keyword.
    """

    bounds: Float[Values, "2 action"] = eqx.field(kw_only=True)

    @abstractmethod
    def act(
        self, memory: Memory, window: Window, set_point: SetPoint, step: Step
    ) -> tuple[Float[Array, "*batch action"], Memory]:
        """Return the action for this step, and the memory for the next.

        The action should be within `bounds`; `actuate` clips it. Rate limits and a bumpless start
        are applied afterwards, and `with_applied` tells the controller what they made of it.

        Args:
            memory: What the last call returned, or `initial_memory` at the first.
            window: `window.state` is the newest reading. `window.states` has the last `lags` + 1
                readings, oldest first, and `window.actions` the `lags` actions that were really
                applied between them. No reading is NaN: the one before stands in for a missing
                one. `window.x` is the estimate, if there is an `estimator`. `window.signals` has
                the task's signals now and over its preview, or is None.
            set_point: One for each state whose target is a range, or None if there is none.
                `goal.ahead(window, set_point, step, leads)` gives every state's target.
            step: The number of steps since the episode began, as an int32 scalar.
        """

    def initial_memory(self, window: Window) -> Memory:
        """Return the memory of a controller that is switched on now. By default, it is None.

        The window is filled as if the plant had rested at its first reading, under the action
        that was applied, or else under `resting`. On the plant, this is called again after the
        guards have held the action, and `step` then goes on counting.
        """
        nothing: PyTree = None
        return nothing

    def with_applied(self, memory: Memory, action: Float[Array, "*batch action"]) -> Memory:
        """Return the memory as it would be, had the last call of `act` given `action`.

        The actuator may not do as it was asked: it has a rate limit, or an operator has taken
        over. This is called any number of times between two calls of `act`, so it must replace
        the last action and not add one. A controller that takes its earlier actions from
        `window.actions` has no need of it.
        """
        return memory

    @property
    def tracks_the_actuator(self) -> bool:
        """Whether a change that `with_applied` makes stays in all later actions, as in an integral.

        The offset of a bumpless start is then kept out of what `with_applied` is told.
        """
        return False

    @property
    def lags(self) -> int:
        """The number of earlier readings and actions that its window must hold."""
        return 0

    @property
    def goal(self) -> Goal | None:
        """Its scaled targets, `task.goal.rescaled(task.frame)`. Without them, it gets no set point.

        The policy and each export take the names and the ranges of their set points from here.
        """
        return None

    @property
    def estimator(self) -> Estimator | None:
        """The Kalman filter whose estimate it acts on. The loop runs it, and fills `window.x`."""
        return None

    @property
    def kept_bands(self) -> Limits | None:
        """The scaled bands that it keeps the states in. The guards flag ends that cross."""
        return None

    def resting(
        self, reading: Float[Array, "*batch state"], signals: Float[Array, "*batch signal"] | None
    ) -> Float[Array, "*batch action"]:
        """Return where the actuators are taken to have stood before a start, if nobody says.

        By default, that is the action which holds the estimator's model at `reading`. With no
        estimator, it is the action nearest to zero.
        """
        if self.estimator is not None:
            return self.estimator.rest(reading, signals)
        idle = jnp.clip(0, *jax.lax.stop_gradient(self.bounds)).astype(reading.dtype)
        return jnp.broadcast_to(idle, (*reading.shape[:-1], len(idle)))

    @property
    def allows_for_gaps(self) -> bool:
        """Whether it does better, when a reading is missing, than to act on the one before.

        If so, the guards let it act under a larger share of missing readings.
        """
        return self.estimator is not None

    def under_gaps(
        self, bridged: Float[Array, " state"], usable: Bool[Array, " state"]
    ) -> "Controller[Memory]":
        """Return the controller to use for one step on the plant, where readings may be missing.

        Args:
            bridged: How many readings of each state were missed just before its newest.
            usable: Whether each state's newest reading is still recent enough to act on.
        """
        return self

    def forgetful(self) -> "Controller[Memory]":
        """Return a copy whose actions do not depend on its memory, for imitating the logs."""
        return self

    def deployed(self, simulator: Callable[[], object]) -> "Controller[Memory]":
        """Return the saved controller, ready to act. Only a planner needs the run's `simulator`."""
        return self
