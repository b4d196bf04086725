"""mbrl-lib's CEM step ("plan") or ensemble rollout ("rollout"), at the sizes of ../workloads.py.

Prints the seconds of one for each line on stdin.
"""

import sys
from types import SimpleNamespace

import numpy as np
import omegaconf
import torch
from mbrl import models, planning
from serving import DEVICE, serve

torch.set_default_device(DEVICE)
START = np.array([-1.0, 0.0, 0.0])
TARGET, WEIGHTS = torch.tensor([1.0, 0, 0]), torch.tensor([2, 2, 0.1])


def model_of(layers, units):
    silu = omegaconf.OmegaConf.create({"_target_": "torch.nn.SiLU", "inplace": True})
    network = models.GaussianMLP(
        4, 3, DEVICE, layers, 5, units, propagation_method="fixed_model", activation_fn_cfg=silu
    )
    return models.OneDTransitionRewardModel(network, learned_rewards=False).eval()


def reward(actions, states):
    return torch.expm1(-0.5 * (states - TARGET).square() @ WEIGHTS)[:, None]


def never(actions, states):
    return torch.zeros(len(states), 1, dtype=torch.bool)


def planner():
    spaces = SimpleNamespace(observation_space=None, action_space=None)
    env = models.ModelEnv(spaces, model_of(3, 200), never, reward)
    cem = planning.CEMOptimizer(
        5, 0.1, 500, 15 * [[-2]], 15 * [[2]], 0.1, DEVICE, clipped_normal=True
    )
    return lambda: cem.optimize(
        lambda plans: env.evaluate_action_sequences(plans, START, 20), torch.zeros(15, 1)
    )


def roller():
    model, actions, generator = model_of(2, 512), torch.rand(50, 1000, 1), torch.Generator(DEVICE)

    def roll():
        state = model.reset(np.tile(START, (1000, 1)).astype(np.float32), generator)
        for action in actions:
            states, _, _, state = model.sample(action, state, rng=generator)
        return states

    return roll


work = {"plan": planner, "rollout": roller}[sys.argv[1]]()
with torch.inference_mode():
    serve(lambda: work().isfinite().all())
