"""A vision transformer written with einops."""

import numpy as np
import torch
from einops import rearrange, reduce, repeat
from einops.layers.torch import Rearrange
from torch import einsum, nn


class Attention(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.heads, self.scale = heads, (dim // heads) ** -0.5
        self.norm, self.attend = nn.LayerNorm(dim), nn.Softmax(dim=-1)
        self.to_qkv, self.to_out = nn.Linear(dim, dim * 3, bias=False), nn.Linear(dim, dim)

    def forward(self, x):
        q, k, v = (rearrange(t, "b n (h d) -> b h n d", h=self.heads) for t in self.to_qkv(self.norm(x)).chunk(3, -1))
        weights = self.attend(einsum("b h i d, b h j d -> b h i j", q, k) * self.scale)
        return self.to_out(rearrange(torch.matmul(weights, v), "b h n d -> b n (h d)"))


class ViT(nn.Module):
    def __init__(self, dim=16):
        super().__init__()
        self.patches = nn.Sequential(nn.Conv2d(3, dim, 4, 4), Rearrange("b c h w -> b (h w) c"), nn.LayerNorm(dim))
        self.positions, self.token = nn.Parameter(torch.randn(1, 5, dim)), nn.Parameter(torch.zeros(1, 1, dim))
        nn.init.trunc_normal_(self.token, std=0.02)
        self.layers = nn.ModuleList([])
        for _ in range(2):
            feed_forward = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 32), nn.GELU(), nn.Linear(32, dim))
            self.layers.append(nn.ModuleList([Attention(dim, 2), feed_forward]))
        self.head = nn.Linear(dim, 5)

    def forward(self, images):
        x = torch.cat((repeat(self.token, "1 1 d -> b 1 d", b=len(images)), self.patches(images)), dim=1)
        x += self.positions[:, : x.shape[1]]
        for attention, feed_forward in self.layers:
            x = attention(x) + x
            x = feed_forward(x) + x
        return self.head(x[:, 0] + reduce(x, "b n d -> b d", "mean"))


def main(initialise, folder):
    rng, model, losses = np.random.default_rng(0), initialise(ViT()), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=10)
    for _ in range(10):
        images, labels = torch.from_numpy(rng.random((4, 3, 8, 8), np.float32)), torch.tensor(rng.integers(0, 5, 4))
        loss = nn.CrossEntropyLoss(label_smoothing=0.1)(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses
