"""A mixture of experts that sends each token to two of them, with a loss that balances their load."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Mixture(nn.Module):
    def __init__(self, width=8, count=4):
        super().__init__()
        self.gate = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 16), nn.SiLU(), nn.Linear(16, width)) for _ in range(count)
        )

    def forward(self, x):
        tokens, count = x.view(-1, x.shape[-1]), len(self.experts)
        shares = F.softmax(self.gate(tokens), dim=1, dtype=torch.float)
        weights, chosen = torch.topk(shares, 2, dim=-1)
        weights /= weights.sum(dim=-1, keepdim=True)
        routes, result = F.one_hot(chosen, num_classes=count).permute(2, 1, 0), torch.zeros_like(tokens)
        for expert, route in zip(self.experts, routes):
            place, token = torch.where(route)
            result.index_add_(0, token, expert(tokens[token]) * weights[token, place, None])
        load = torch.bincount(chosen.flatten(), minlength=count).float() / chosen.numel()
        return x + result.reshape_as(x), count * torch.dot(load, shares.mean(0))


def main(initialise, folder):
    rng, model, losses = np.random.default_rng(0), initialise(Mixture()), []
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, amsgrad=True, foreach=False)
    for _ in range(10):
        x = torch.tensor(rng.standard_normal((2, 3, 8)), dtype=torch.float32)
        y, imbalance = model(x)
        loss = F.mse_loss(y, x.roll(1, dims=-1)) + 0.1 * imbalance
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
