"""What is exported: a controller or a plant, as one step with named ports."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from rollcast.controllers.controller import Controller
from rollcast.controllers.deployment import Deployment, deployment_of
from rollcast.controllers.policies import Feedback
from rollcast.core.errors import RollcastError
from rollcast.core.protocols import Window
from rollcast.core.scaling import Frame
from rollcast.core.trees import cast, zeros_for
from rollcast.data.logs.columns import heading
from rollcast.estimation.beliefs import estimate_from, next_reading, updated_estimate
from rollcast.export.program import Program
from rollcast.export.tracing import program_of
from rollcast.runs.manifest import Manifest
from rollcast.runs.store import RunStore
from rollcast.simulation.cautions import on_holding
from rollcast.tasks.goal import Goal

# The next memory, the output, and the sum of the flags.
StepResult = tuple[Float[Array, " memory"], Float[Array, " output"], Float[Array, ""] | float]


class Column(NamedTuple):
    """One named value of an input or output."""

    name: str
    unit: str
    usual: float  # a value that it may well have
    range: tuple[float, float] | None = None

    @property
    def span(self) -> float:
        """The width of its range, or 0 if it has none."""
        return self.range[1] - self.range[0] if self.range else 0.0

    def __str__(self) -> str:
        label = f"{self.name} [{self.unit}]" if self.unit else self.name
        return label + (" from {:.10g} to {:.10g}".format(*self.range) if self.range else "")


class Socket(NamedTuple):
    """One input or output of a step: some rows of the same columns."""

    columns: tuple[Column, ...]
    rows: int = 1
    frame: Frame | None = None  # of an input that is centred and scaled before the step

    @property
    def size(self) -> int:
        return self.rows * len(self.columns)


@dataclass(frozen=True, eq=False)
class Unit:
    """A step, and what its caller must know of it."""

    step: Callable[..., StepResult]  # takes the memory and then each input, all flat
    memory: int  # its size; it starts as zeros
    inputs: dict[str, Socket]
    output: tuple[str, Socket]
    dtype: type[np.floating]
    step_time: float | None
    time_unit: str
    is_plant: bool = False
    needs_memory: bool = True  # for more than riding out a missing reading
    cautions: tuple[str, ...] = ()

    @cached_property
    def program(self) -> Program:
        sizes = [self.memory, *(socket.size for socket in self.inputs.values())]
        with jax.enable_x64(self.dtype is np.float64):
            return program_of(self.step, *(np.zeros(size, self.dtype) for size in sizes))


def controller_in(run: RunStore) -> Unit:
    """Return the run's policy behind its guards, which is the step that the live policy takes."""
    manifest = run.manifest
    controller: Controller = run.load("policy")
    if manifest.settings["controller"] == "mpc":
        raise RollcastError(
            f"{run.path} holds MPC, which plans with a solver and cannot be exported. Run it with "
            "rollcast.load_policy, or train another controller, such as predictive"
        )
    frame = manifest.frame
    assert frame is not None  # it is saved with the policy
    deployment = deployment_of(
        controller, manifest, run.rate_limits(), run.episodes(), run.levels()
    )
    blank_memory, unflatten = ravel_pytree(deployment.blank())

    def step(
        memory: Array, reading: Array, target: Array, signals: Array, applied: Array
    ) -> StepResult:
        signals = signals.reshape(deployment.ahead, len(manifest.signal_names))
        after = deployment(unflatten(memory), reading, target, signals, applied)
        return ravel_pytree(after)[0], after.agent.action, after.flags

    state_units, action_units = _units_of_measure(manifest)
    states = tuple(map(Column, manifest.layout.state_names, state_units, frame.centre))
    bounds = np.transpose(manifest.bounds)
    actions = tuple(map(_ranged_column, manifest.layout.chosen_names, action_units, bounds))
    targets = _target_columns(controller.goal, states, frame)
    return Unit(
        step=step,
        memory=blank_memory.size,
        inputs={
            "observation": Socket(states, frame=frame),
            "target": Socket(targets, frame=frame.of(deployment.ranged)),
            "signals": Socket(_signal_columns(run), rows=deployment.ahead),
            "applied": Socket(actions),
        },
        output=("action", Socket(actions)),
        dtype=np.float32,
        step_time=manifest.step_time,
        time_unit=manifest.time_unit,
        needs_memory=not _is_memoryless(deployment),
        cautions=on_holding(run.model(), frame, run.objective().goal) if manifest.model else (),
    )


def plant_in(run: RunStore) -> Unit:
    """Return the model's mean, which begins at the readings `start`.

    The inputs before the first step are taken to have been those of the first step.
    """
    manifest = run.manifest
    with jax.enable_x64(True):
        model = cast(run.model(), np.float64)
        layout = model.layout
        (usual_state, _), (usual_inputs, _) = model.usual

        def first_window(start: Float[Array, " state"], inputs: Float[Array, " input"]) -> Window:
            lags = 0 if layout.order else layout.span
            past = Window(jnp.tile(start, (1, lags + 1, 1)), jnp.tile(inputs, (1, lags, 1)))
            estimate = estimate_from(model, past)
            return replace(estimate, actions=jnp.tile(inputs, (1, layout.span, 1)))

        blank_window = zeros_for(first_window, *jax.device_put((usual_state, usual_inputs)))
        blank_memory, unflatten = ravel_pytree((0.0, blank_window))

    def step(memory: Array, start: Array, inputs: Array) -> StepResult:
        is_running, window = unflatten(memory)
        first = first_window(start, inputs)
        window = jax.tree.map(lambda old, new: jnp.where(is_running > 0, old, new), window, first)
        mean = next_reading(model, window, inputs[None]).mean
        # A hidden state goes on with no reading; a lag model's state is its readings.
        reading = mean + (jnp.nan if layout.order else 0)
        window = updated_estimate(model, window, inputs[None], reading)
        return ravel_pytree((1.0, window))[0], mean[0], 0.0

    state_units, input_units = _units_of_measure(manifest)
    states = Socket(tuple(map(Column, layout.state_names, state_units, usual_state)))
    inputs = Socket(tuple(map(Column, layout.action_names, input_units, usual_inputs)))
    return Unit(
        step=step,
        memory=blank_memory.size,
        inputs={"start": states, "inputs": inputs},
        output=("readings", states),
        dtype=np.float64,
        step_time=manifest.step_time,
        time_unit=manifest.time_unit,
        is_plant=True,
    )


def _units_of_measure(manifest: Manifest) -> tuple[list[str], list[str]]:
    """Return the units of the states and of the inputs. A name that has its unit needs none."""

    def units(names: tuple[str, ...], labels: tuple[str, ...]) -> list[str]:
        pairs = zip(names, labels, strict=True)
        return ["" if label == name else heading(label).unit for name, label in pairs]

    layout, labels = manifest.layout, manifest.labels
    state_units = units(layout.state_names, labels.state_names)
    return state_units, units(layout.action_names, labels.action_names)


def _target_columns(
    goal: Goal | None, states: tuple[Column, ...], frame: Frame
) -> tuple[Column, ...]:
    if goal is None or not goal.ranged:
        return ()
    ranges = frame.of(goal.ranged).shown(goal.ranges).T
    return tuple(
        _ranged_column(states[column].name, states[column].unit, ends)
        for column, ends in zip(goal.ranged, ranges, strict=True)
    )


def _signal_columns(run: RunStore) -> tuple[Column, ...]:
    units, signals = run.manifest.log_format.units, run.logged().signals
    first_row = dict(zip(signals.names, signals.table[:1].ravel().tolist(), strict=True))
    names = run.manifest.signal_names
    return tuple(Column(name, units.get(name, ""), first_row[name]) for name in names)


def _ranged_column(name: str, unit: str, ends: Float[np.ndarray, " 2"]) -> Column:
    return Column(name, unit, float(ends.mean()), (float(ends[0]), float(ends[1])))


def _is_memoryless(deployment: Deployment) -> bool:
    """Return whether the action depends on this call's inputs alone, while all are good."""
    agent, controller = deployment.agent, deployment.agent.controller
    is_limited = agent.rate_limits or agent.levels
    if not isinstance(controller, Feedback) or is_limited or max(deployment.periods) > 1:
        return False
    is_timed = controller.inputs.time_span or (controller.goal and len(controller.goal.path) > 1)
    return not (is_timed or controller.lags or controller.estimator)
