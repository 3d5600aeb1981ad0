"""A small residual network on a loader with workers."""

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
import torch.optim as optim
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, Subset, TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 4, 3, 1)
        self.block = nn.Sequential(
            nn.Conv2d(4, 8, kernel_size=3, stride=2, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        )
        self.shortcut = nn.Sequential(nn.Conv2d(4, 8, kernel_size=1, stride=2, bias=False), nn.GroupNorm(2, 8))
        self.pool, self.dropout, self.fc = nn.AdaptiveAvgPool2d((2, 2)), nn.Dropout2d(0.0), nn.Linear(32, 5)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.stem(x)), 2)
        out = self.shortcut(x)
        out += self.block(x)
        out = self.dropout(self.pool(out))
        return F.log_softmax(self.fc(out.view(out.size(0), -1)), dim=1)


def main(initialise, folder):
    rng = np.random.default_rng(0)
    dataset = TensorDataset(torch.Tensor(rng.random((40, 1, 14, 14))).float(), torch.LongTensor(rng.integers(0, 5, 40)))
    loader = DataLoader(Subset(dataset, rng.permutation(40)[:36]), batch_size=8, num_workers=2, pin_memory=True)
    model, losses = initialise(Net()), []
    optimizer = optim.Adadelta(model.parameters(), lr=1.0)
    scheduler = StepLR(optimizer, step_size=1, gamma=0.7)
    for _ in range(2):
        model.train()
        for data, target in loader:
            optimizer.zero_grad()
            loss = F.nll_loss(model(data.to("cpu", non_blocking=True)), target)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        scheduler.step()
    model.eval()
    with torch.no_grad():
        output = model(data)
    guess = output.argmax(dim=1, keepdim=True)
    return [*losses, F.nll_loss(output, target, reduction="sum").item(), guess.eq(target.view_as(guess)).sum().item()]
