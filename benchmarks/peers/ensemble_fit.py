"""Train mbrl-lib's default ensemble, with the settings of its default configuration.

Prints the seconds of one training for each line on stdin.
"""

import sys
import time

import numpy as np
import omegaconf
import torch
from mbrl import models
from mbrl.types import TransitionBatch
from mbrl.util.replay_buffer import BootstrapIterator

MEMBERS = 7
data = np.load(sys.argv[1])
x, y = (((v - v.mean(0)) / v.std(0)).astype(np.float32) for v in (data["x"], data["y"]))
n_state, zeros = y.shape[1], np.zeros(len(x), np.float32)
batch = TransitionBatch(x[:, :n_state], x[:, n_state:], x[:, :n_state] + y, zeros, zeros, zeros)


def train():
    silu = omegaconf.OmegaConf.create({"_target_": "torch.nn.SiLU"})
    network = models.GaussianMLP(
        x.shape[1], n_state, torch.device("cpu"), 4, MEMBERS, 200, activation_fn_cfg=silu
    )
    model = models.OneDTransitionRewardModel(network, learned_rewards=False, num_elites=5)
    batches = BootstrapIterator(batch, 256, MEMBERS, shuffle_each_epoch=True)
    trainer = models.ModelTrainer(model, optim_lr=7.5e-4, weight_decay=3e-5)
    losses, _ = trainer.train(batches, num_epochs=25, patience=25, silent=True)
    assert losses[-1] < losses[0]


for _ in sys.stdin:
    began = time.perf_counter()
    train()
    print(time.perf_counter() - began, flush=True)
