"""Trains the agents that `collect` uses, on the true systems, and writes them into the package.

The expert is the best stage of a long run. The medium agent is that run's first stage that finishes
nine episodes in ten. Training again changes every data set that they make.
"""

import numpy as np

from rollcast.control.backprop import Backprop
from rollcast.control.inputs import new_input
from rollcast.control.recurrent import new_recurrent
from rollcast.core.seeds import key_from, stream
from rollcast.storage.weights import save_weights
from rollcast.tasks.simulated.catalogue import SIMULATED
from rollcast.workflows.collecting.datasets import AGENTS, DATASETS, Part, at_random, references
from rollcast.workflows.offline.starts import resting
from rollcast.workflows.offline.worlds import STARTS, true_problem, world_of

STAGES, UPDATES = 150, 10
SOFTNESS = 0.001  # with exact equations, a limit needs no berth

for name, (_, simulator) in SIMULATED.items():
    problem, rng = true_problem(name), stream(0, "agents")
    poor = Part("scales", at_random, STARTS).run(name, 0)
    starts = resting(problem, simulator.starts(rng, STARTS))
    world = world_of(problem, simulator, problem.objective, starts, poor, softness=SOFTNESS)
    inputs = new_input(problem, np.vstack([one.states for one in poor]), time_input=False)
    policy = new_recurrent(inputs, problem.bounds, 16, [32], rng)
    trainer = Backprop(world, particles=32, updates=UPDATES, epochs=STAGES, learning_rate=0.005)
    state, key, stages = trainer.start(policy, rng), key_from(rng), []
    for index in range(STAGES):
        state, _ = trainer.epoch(state, index, rng)
        policy = trainer.policy(state)
        rating = world.rate(policy, key)
        stages.append((float(rating.returns.mean()), float(rating.ended.mean()), policy))
    *_, expert = max(reversed(stages), key=lambda stage: stage[0])
    save_weights(AGENTS / f"{name}-expert.safetensors", expert)
    known = references(name)
    print(f"{name}: poor {known.poor:.1f}, expert {known.expert:.1f}")
    if "medium" in DATASETS[name]:
        raw, _, medium = next(stage for stage in stages if stage[1] <= 0.1)
        save_weights(AGENTS / f"{name}-medium.safetensors", medium)
        print(f"{name}: medium {raw:.1f}")
