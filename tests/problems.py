"""Control problems on small logs, posed as `train` poses them, so a part can be tried by itself."""

from dataclasses import replace

import jax
import numpy as np

import rollcast
from rollcast.core.scaling import Scaler
from rollcast.core.trees import cast, stack
from rollcast.synthesis.offline_problem import OfflineProblem, Progress
from rollcast.synthesis.robustness import Evidence
from rollcast.systems.statespace.equations import Equations
from rollcast.systems.statespace.form import Map
from rollcast.systems.statespace.model import StateSpace
from rollcast.workflows.defaults import train_settings
from rollcast.workflows.offline.source import opened


def fit_lags(log, folder, **options):
    """A linear lag model of the columns that begin with y and u."""
    state, action = ([name for name in log if name[0] == letter] for letter in "yu")
    options = {"model": "linear", "history": 0, "validation": False} | options
    rollcast.fit(log, folder, state=state, action=action, **options)
    return folder


def posed(folder, task, instead=lambda model: model):
    """The problem of a task on a saved model, or on what `instead` makes of that."""
    with opened(folder, rollcast.Task(**task)) as source:
        model = instead(source.model)
        source = replace(source, model=model, task=source.task.on(model.layout))
        settings = train_settings(source.task, "smooth", {})
        return OfflineProblem(
            task=source.task,
            posterior=model,
            simulator=source.simulators(settings, 0)[0],
            starts=source.starts(0),
            logs=source.episodes,
            settings=settings,
            step_time=1.0,
            evidence=Evidence(model, source.logs),
            progress=Progress(0, None, lambda state: state),
        )


def live(problem, controller):
    task = problem.task
    parts = task.rate_limits, problem.logs, task.switching
    return rollcast.Policy(cast(controller, np.float32), task, *parts)


def first_order(like, pole=0.9, gain=1.0, delay=0, curve=0.0, noise=0.01):
    """x′ = pole x + (1 − pole) gain u and y = x + curve tanh(4 x), in the columns of `like`."""
    units = int(bool(curve))
    transition = Map(
        np.array([[pole], [(1 - pole) * gain], [0]]), np.zeros((3, units)), np.zeros((units, 1))
    )
    sensors = Map(np.eye(2, 1), 4 * np.eye(2, units), np.full((units, 1), curve))
    equations = Equations(transition, sensors, np.zeros((1, 1)), noise * np.eye(1), np.eye(1))
    with jax.enable_x64(True):
        plain = cast(Scaler(np.zeros(1), np.ones(1)), np.float64)
        return StateSpace(
            members=stack([equations] * 2),
            fits=1,
            readings=plain,
            actions=plain,
            ranges=jax.device_put(np.array([[-np.inf], [np.inf]])),
            curvature=jax.device_put(np.zeros(1)),
            layout=replace(like.layout, order=1, delays=(delay,), history=delay + 2),
            inputs=like.inputs,
            support=like.support,
        )
