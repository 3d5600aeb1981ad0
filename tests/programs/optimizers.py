"""Muon for the matrices and Lion for the rest, both as a user writes them."""

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import Optimizer


class Lion(Optimizer):
    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in filter(lambda p: p.grad is not None, group["params"]):
                state, (beta1, beta2) = self.state[p], group["betas"]
                if len(state) == 0:
                    state["exp_avg"] = torch.zeros_like(p, memory_format=torch.preserve_format)
                p.data.mul_(1 - group["lr"] * group["weight_decay"])
                p.add_(state["exp_avg"].clone().mul_(beta1).add(p.grad, alpha=1 - beta1).sign_(), alpha=-group["lr"])
                state["exp_avg"].mul_(beta2).add_(p.grad, alpha=1 - beta2)


def orthogonalised(matrix):
    tall = matrix.size(-2) > matrix.size(-1)
    x = matrix.mT if tall else matrix
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.addmm(x, -4.775 * gram + 2.0315 * torch.mm(gram, gram), x, beta=3.4445)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    def __init__(self, params, lr=0.02, momentum=0.95):
        super().__init__(sorted(params, key=lambda p: p.size(), reverse=True), {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                buffer = self.state[p].setdefault("momentum_buffer", torch.zeros_like(p))
                buffer.lerp_(p.grad, 1 - group["momentum"])
                update = orthogonalised(p.grad.lerp_(buffer, group["momentum"]).view(len(p), -1))
                p.add_(update.reshape(p.shape), alpha=-group["lr"] * max(1, p.size(0) / p.size(1)) ** 0.5)


def main(initialise, folder):
    model = initialise(nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)))
    matrices, others = ([p for p in model.parameters() if (p.ndim >= 2) == wanted] for wanted in (True, False))
    optimizers, rng, losses = [Muon(matrices), Lion(others, 1e-2, weight_decay=0.1)], np.random.default_rng(0), []
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(each, T_max=10) for each in optimizers]
    for _ in range(10):
        x = torch.FloatTensor(rng.standard_normal((16, 2, 5)))
        loss = nn.MSELoss()(model(x), x[:, 0, :3])
        loss.backward()
        for each in (*optimizers, *schedules):
            each.step()
        model.zero_grad(set_to_none=True)
        losses.append(loss.item())
    return losses
