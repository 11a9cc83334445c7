"""Predict a distribution with two peaks: one label against a mixture's six parameters."""

import numpy as np
import torch
from torch.distributions import Categorical, MixtureSameFamily, Normal

from skestim import TorchRegressor


def network(n_features):
    return torch.nn.Sequential(
        torch.nn.Linear(n_features, 32), torch.nn.Tanh(), torch.nn.Linear(32, 6)
    )


def mixture(parameters):
    logits, means, log_deviations = parameters.chunk(3, dim=1)
    return MixtureSameFamily(Categorical(logits=logits), Normal(means, log_deviations.exp()))


def negative_log_likelihood(output, target):
    return -mixture(output).log_prob(target[:, 0])


rng = np.random.default_rng(0)
x = rng.uniform(1, 3, size=(1500, 1))
y = x[:, 0] * rng.choice([-1, 1], size=1500) + rng.normal(scale=0.2, size=1500)

# Without label_shapes, one label against six outputs would be an error.
model = TorchRegressor(network, loss=negative_log_likelihood, label_shapes=(-1, 1), random_state=0)
model.fit(x[:1200], y[:1200])

peaks = mixture(torch.tensor(model.predict_outputs([[2.0]]))).component_distribution.mean[0]
print(f"Upper peak at x = 2: {peaks.max():.2f}")
print(f"Lower peak at x = 2: {peaks.min():.2f}")
print(f"Held-out log-likelihood: {model.score(x[1200:], y[1200:]):.2f}")
