"""One step of a policy as an ONNX graph. Each function mirrors the module that it is named for."""

from itertools import accumulate

import numpy as np

from rollcast.control.inputs import ERROR_CAP, UNIFORM, PolicyInput, SetPointInput
from rollcast.control.policies import Feedback, Mlp, Rbf
from rollcast.control.recurrent import Gru, Head, Recurrent
from rollcast.core.scaling import Frame, Scaler, Turns
from rollcast.export.onnx_graph import Graph, Value
from rollcast.models.ensemble.network import Layer
from rollcast.runs.policy import LARGEST_OBSERVATION


def memory_sizes(policy: Feedback | Recurrent, n_state: int) -> dict[str, int]:
    """The parts of the memory, in order. The last action is first, for the caller to correct."""
    inputs, n_action = policy.inputs, policy.bounds.shape[1]
    hidden = len(policy.gru.loop) if isinstance(policy, Recurrent) else 0
    follows_path = inputs.goal is not None and len(inputs.goal.path) > 1
    sizes = {
        "last action": n_action * bool(hidden or inputs.lags),
        "step": int(bool(hidden or inputs.lags or inputs.time_span or follows_path)),
        "earlier actions": n_action * max(inputs.lags - 1, 0),
        "earlier states": n_state * inputs.lags,
        "hidden": hidden,
    }
    return {name: size for name, size in sizes.items() if size}


def policy_step(
    graph: Graph, policy: Feedback | Recurrent, frame: Frame
) -> dict[str, tuple[Value, int]]:
    """Adds the inputs to `graph`; returns the outputs and their sizes."""
    (low, high), lags, goal = np.asarray(policy.bounds), policy.lags, policy.inputs.goal
    n_state, state = len(frame.scale), graph.scaled_input("observation", frame, frame.needs_float64)
    state = state.clipped(-LARGEST_OBSERVATION, LARGEST_OBSERVATION)
    set_point = None
    if goal is not None and goal.ranged:
        set_point = graph.scaled_input("target", frame.of(goal.ranged), frame.needs_float64)
        set_point = set_point.clipped(*np.asarray(goal.ranges))
    sizes, old = memory_sizes(policy, n_state), {}
    if sizes:
        memory = graph.input("memory", sum(sizes.values()))
        for (name, size), end in zip(sizes.items(), accumulate(sizes.values()), strict=True):
            old[name] = memory.columns(range(end - size, end))
    new = {"step": old["step"] + 1} if sizes else {}

    def once_begun(kept: Value, at_first: object) -> Value:
        return graph.apply("Where", old["step"].then("Greater", 0.5), kept, at_first)

    if "last action" in old:
        old["last action"] = old["last action"].clipped(low, high)
    history = None
    if lags:
        states = graph.join([once_begun(old["earlier states"], graph.join(lags * [state])), state])
        actions = graph.join([old[n] for n in ("earlier actions", "last action") if n in old])
        actions = once_begun(actions, np.tile(np.clip(0, low, high), lags))
        new["earlier states"] = states.columns(range(n_state, (lags + 1) * n_state))
        if lags > 1:
            new["earlier actions"] = actions.columns(range(len(low), lags * len(low)))
        history = new["earlier states"] - states.columns(range(lags * n_state)), actions
    x = _policy_input(policy.inputs, state, history, set_point, old.get("step"))
    if isinstance(policy, Recurrent):
        last = (old["last action"] * 2 - low - high) / np.where(high > low, high - low, 1)
        new["hidden"] = _gru(policy.gru, old["hidden"], graph.join([x, once_begun(last, 0.0)]))
        raw = _head(policy.head, graph.join([x, new["hidden"]])).columns(range(len(low)))
        unit = raw.then("Tanh") if policy.tanh else raw.softened(1.0)
    else:
        network = policy.network
        sine = (_rbf(network, x) if isinstance(network, Rbf) else _mlp(network, x)).then("Sin")
        unit = sine * 1.5 - sine * sine * sine * 0.5
    action = new["last action"] = ((unit + 1) * 0.5 * (high - low) + low).clipped(low, high)
    outputs = {"action": (action, len(low))}
    if sizes:
        outputs["next_memory"] = graph.join([new[name] for name in sizes]), sum(sizes.values())
    return outputs


def _policy_input(
    inputs: PolicyInput,
    state: Value,
    history: tuple[Value, Value] | None,
    set_point: Value | None,
    step: Value | None,
) -> Value:
    graph, angles, turns, unrolled = state.graph, inputs.angles, inputs.turns, state
    is_angle = np.not_equal(turns, 0)
    if angles:
        plain = [] if is_angle.all() else [state.columns(np.flatnonzero(~is_angle))]
        turned = state.columns(angles)
        unrolled = graph.join([*plain, turned.then("Cos"), turned.then("Sin")])
    parts = [_standardised(inputs.scaler, unrolled)]
    if inputs.time_span and step is not None:
        parts.append(((step / inputs.time_span).then("Min", 1.0) - 0.5) * UNIFORM)
    if inputs.lookback is not None and history is not None:
        changes = _wrapped(history[0], inputs.lags * turns)
        parts.append(_standardised(inputs.lookback.scaler, graph.join([changes, history[1]])))
    if inputs.aim is not None:
        parts += _aim(inputs.aim, turns, state, set_point, step)
    return graph.join(parts)


def _aim(
    aim: SetPointInput, turns: Turns, state: Value, set_point: Value | None, step: Value | None
) -> list[Value]:
    goal, path, parts = aim.goal, np.asarray(aim.goal.path), []
    for lead in aim.leads:
        target = path[0]
        if len(path) > 1 and step is not None:
            row = (step + lead).columns(np.array(0)).then("Min", len(path) - 1.0)
            target = state.graph.apply("Gather", path, row.then("Cast", to=7))  # 7 is int64
        if set_point is not None:
            target = set_point @ np.eye(path.shape[1])[list(goal.ranged)] + target
        parts.append((_wrapped(state - target, turns) @ aim.picks).softened(ERROR_CAP))
    if set_point is not None:
        low, high = np.asarray(goal.ranges)
        parts.append(((set_point - low) / (high - low) - 0.5) * UNIFORM)
    return parts


def _standardised(scaler: Scaler, x: Value) -> Value:
    return (x - scaler.mean) / scaler.scale


def _wrapped(x: Value, turns: Turns) -> Value:
    turn = np.array(turns)
    return x - (x / np.where(turn, turn, 1)).then("Round") * turn if any(turns) else x


def _layer(layer: Layer, x: Value) -> Value:
    return x @ layer.weight + layer.bias


def _gru(gru: Gru, hidden: Value, x: Value) -> Value:
    size = len(gru.loop)
    new, old = (
        [gates.columns(range(i * size, (i + 1) * size)) for i in range(3)]
        for gates in (_layer(gru.entry, x), hidden @ gru.loop)
    )
    reset, keep = (((new[i] + old[i]) * 0.5).then("Tanh") * 0.5 + 0.5 for i in (0, 1))
    return keep * hidden - (keep - 1) * (new[2] + reset * old[2]).then("Tanh")


def _head(head: Head, x: Value) -> Value:
    hidden = x
    for layer in head.layers[:-1]:
        hidden = _layer(layer, hidden).then("Relu")
    return _layer(head.layers[-1], hidden) + x @ head.shortcut


def _rbf(rbf: Rbf, x: Value) -> Value:
    inverse, second = np.exp(-np.asarray(rbf.log_length))[:, None], np.array([1], np.int64)
    scaled = (x.then("Unsqueeze", second + 1) - rbf.centres) * inverse
    bases = ((scaled * scaled).then("ReduceSum", second, keepdims=0) * -0.5).then("Exp")
    at_zero = np.exp(-0.5 * np.sum((np.asarray(rbf.centres) * inverse) ** 2, axis=0))
    return (bases - at_zero) @ rbf.weights + rbf.bias


def _mlp(mlp: Mlp, x: Value) -> Value:
    for layer, (weight, bias) in enumerate(zip(mlp.weights, mlp.biases, strict=True)):
        x = (x.then("Tanh") if layer else x) @ weight / len(weight) ** 0.5 + bias
    return x
