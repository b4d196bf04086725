"""Recurrent SAC's update in plain PyTorch, with rollcast's networks and losses.

Prints the seconds of as many updates as its argument says, for each line on stdin. It is spared the
replay's sampling.
"""

import copy
import math
import sys

import torch
from serving import DEVICE, serve
from torch import nn

torch.set_default_device(DEVICE)
torch.backends.cuda.matmul.allow_tf32 = True  # as rollcast's update does

SEEN, UNITS, BATCH, LENGTH = 4, 128, 32, 64


def head(inputs, outputs):
    layers = nn.Linear(inputs, UNITS), nn.ReLU(True), nn.Linear(UNITS, UNITS), nn.ReLU(True)
    return nn.Sequential(*layers, nn.Linear(UNITS, outputs))


class Network(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.gru, self.heads = nn.GRU(SEEN + 1, UNITS), nn.ModuleList(heads)

    def context(self, observed, last):
        return torch.cat([observed, self.gru(torch.cat([observed, last], -1))[0]], -1)

    def values(self, context, action):
        x = torch.cat([context, action], -1)
        return torch.cat([head(x) for head in self.heads], -1)


actor = Network([head(SEEN + UNITS, 2)])
critic = Network([head(SEEN + UNITS + 1, 1) for _ in range(2)])
target, log_temperature = copy.deepcopy(critic), torch.zeros((), requires_grad=True)
adam = torch.optim.Adam([*actor.parameters(), *critic.parameters(), log_temperature], fused=True)
observed, last = torch.randn(LENGTH + 1, BATCH, SEEN), torch.rand(LENGTH + 1, BATCH, 1)
rewards = torch.randn(LENGTH, BATCH, 1)


def update():
    mean, log_spread = actor.heads[0](actor.context(observed, last)).chunk(2, -1)
    normal, log_spread = torch.randn_like(mean), log_spread.clamp(-5, 2)
    raw = mean + log_spread.exp() * normal
    log_slope = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))
    action, log_density = raw.tanh(), -0.5 * normal.square() - log_spread - log_slope
    temperature = log_temperature.detach().exp()
    with torch.no_grad():
        ahead = target.values(target.context(observed, last)[1:], action[1:]).amin(-1, True)
        wanted = rewards + 0.99 * (ahead - temperature * log_density[1:])
    context = critic.context(observed, last)[:-1]
    loss = (critic.values(context, last[1:]) - wanted).square().mean()
    critic.heads.requires_grad_(False)
    value, entropy = critic.values(context.detach(), action[:-1]).amin(-1), -log_density[:-1].mean()
    critic.heads.requires_grad_(True)
    loss += -value.mean() - temperature * entropy + log_temperature * (entropy.detach() + 1)
    adam.zero_grad()
    loss.backward()
    adam.step()
    with torch.no_grad():
        torch._foreach_lerp_(list(target.parameters()), list(critic.parameters()), 0.02)
    return loss.detach()


serve(lambda: torch.stack([update() for _ in range(int(sys.argv[1]))]).isfinite().all())
