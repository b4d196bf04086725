"""The policy gradient of ../workloads.py in GPyTorch. Arguments: the data, and the dtype.

Prints the seconds of one gradient for each line on stdin.
"""

import sys

import gpytorch
import numpy as np
import torch
from serving import DEVICE, serve

torch.set_default_device(DEVICE)
torch.set_default_dtype(dtype := getattr(torch, sys.argv[2]))
data = {name: torch.as_tensor(values, dtype=dtype) for name, values in np.load(sys.argv[1]).items()}
x, y, starts = data["x"], data["y"], data["starts"]
x_mean, x_scale, y_mean, y_scale = x.mean(0), x.std(0), y.mean(0), y.std(0)
outputs, (n_state, units) = torch.Size([y.shape[1]]), (y.shape[1], int(data["units"]))


class Process(gpytorch.models.ExactGP):
    def __init__(self):
        likelihood = gpytorch.likelihoods.GaussianLikelihood(batch_shape=outputs)
        super().__init__((x - x_mean) / x_scale, ((y - y_mean) / y_scale).T, likelihood)
        self.kernel = gpytorch.kernels.ScaleKernel(
            gpytorch.kernels.RBFKernel(ard_num_dims=x.shape[1], batch_shape=outputs),
            batch_shape=outputs,
        )
        self.kernel.base_kernel.lengthscale, likelihood.noise = 2.0, 1e-3

    def forward(self, z):
        return gpytorch.distributions.MultivariateNormal(torch.zeros(z.shape[:-1]), self.kernel(z))


process = Process().eval().requires_grad_(False)
centres = torch.randn(units, n_state, requires_grad=True)
log_length = torch.ones(n_state, requires_grad=True)
weights = (0.1 * torch.randn(units, 1)).requires_grad_()


def gradient():
    state, total = starts, 0.0
    for _ in range(int(data["horizon"])):
        z = (state - x_mean[:n_state]) / x_scale[:n_state]
        bases = torch.exp(-0.5 * ((z[:, None] - centres) / log_length.exp()).square().sum(-1))
        raw = bases @ weights
        action = 2 * (9 * raw.sin() + (3 * raw).sin()) / 8
        marginal = process((torch.cat([state, action], 1) - x_mean) / x_scale)
        deviation = (marginal.variance + process.likelihood.noise).sqrt()
        change = marginal.mean + deviation * torch.randn_like(deviation)
        state = state + change.T * y_scale + y_mean
        error = (data["weights"] * (state - data["target"]).square()).sum(-1)
        total = total + torch.expm1(-0.5 * error).mean()
    return torch.autograd.grad(total, [centres, log_length, weights])


# Its fastest settings: cached solves, and no argument checks.
with gpytorch.settings.fast_pred_var(), gpytorch.settings.debug(False):
    # A time counts only if the variances are right, against a plain solve in float64.
    points, exact = (x[:100] - x_mean) / x_scale + 0.1, Process().double().kernel
    known, asked = process.train_inputs[0].double(), points.double()
    cross, gram = exact(known, asked).to_dense(), exact(known).to_dense() + 1e-3 * torch.eye(len(x))
    variances = exact(asked, diag=True) - (cross * torch.linalg.solve(gram, cross)).sum(1)
    assert ((process(points).variance - variances).abs() < 0.01 * (variances + 1e-3)).all()
    serve(lambda: all(part.isfinite().all() for part in gradient()))
