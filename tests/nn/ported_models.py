"""Models written for PyTorch. The tests run this file as it is, and again with `torch` renamed to `minigrad`."""

import math

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, HEADS, LENGTH = 11, 16, 4, 6


class GptBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH, bias=False)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(approximate="tanh"), nn.Linear(32, WIDTH))
        self.register_buffer("visible", torch.tril(torch.ones(LENGTH, LENGTH))[None, None], persistent=False)

    def forward(self, x):
        batch, length, _ = x.size()
        parts = self.qkv(self.before_attention(x)).split(WIDTH, dim=2)
        q, k, v = (part.view(batch, length, HEADS, -1).transpose(1, 2) for part in parts)
        scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
        scores = scores.masked_fill(self.visible[:, :, :length, :length] == 0, float("-inf"))
        x = x + self.out((F.softmax(scores, dim=-1) @ v).transpose(1, 2).contiguous().view_as(x))
        x += self.mlp(self.before_mlp(x.clone()))
        return x


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleDict({"token": nn.Embedding(VOCABULARY, WIDTH), "place": nn.Embedding(LENGTH, WIDTH)})
        self.blocks = nn.ModuleList(GptBlock() for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.tables.token.weight = self.head.weight

    def forward(self, ids):
        x = self.tables.token(ids) + self.tables["place"](torch.arange(ids.size(1), device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    @torch.no_grad()
    def generate(self, ids, count):
        for _ in range(count):
            logits = self(ids[:, -LENGTH:])[:, -1, :]
            logits[logits < torch.topk(logits, 1).values[:, [-1]]] = -float("inf")
            ids = torch.cat((ids, torch.multinomial(F.softmax(logits, dim=-1), num_samples=1)), dim=1)
        return ids


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        size = WIDTH // HEADS
        self.table, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH, eps=1e-6)
        self.gain = nn.Parameter(torch.rand(WIDTH))
        self.q, self.kv = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 48, bias=False), nn.Linear(24, VOCABULARY, bias=False)
        angles = torch.outer(torch.arange(LENGTH).float(), 1.0 / 10000 ** (torch.arange(0, size, 2).float() / size))
        self.register_buffer("angles", angles.repeat(1, 2))

    def rotate(self, x):
        first, second = x.chunk(2, dim=-1)
        return x * self.angles.cos() + torch.cat([-second, first], dim=-1) * self.angles.sin()

    def forward(self, ids):
        x = self.table(ids)
        normed = self.norm(x)
        q = self.q(normed).reshape(*ids.shape, HEADS, -1).permute(0, 2, 1, 3)
        k, v = self.kv(normed).view(*ids.shape, 2, HEADS // 2, -1).permute(2, 0, 3, 1, 4).unbind(0)
        y = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + y.transpose(1, 2).flatten(2)
        x = (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x) * self.gain
        gate, value = self.up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * value)


class Lora(nn.Linear):
    def __init__(self, in_features, out_features, rank):
        super().__init__(in_features, out_features)
        self.weight.requires_grad = False
        self.a = nn.Parameter(self.weight.new_zeros((rank, in_features)))
        self.b = nn.Parameter(torch.randn(out_features, rank))
        nn.init.kaiming_uniform_(self.a, a=math.sqrt(5))
        self.merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * (self.b @ self.a)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        result = F.linear(x, self.weight, self.bias)
        if not self.merged:
            result += torch.einsum("...i,ri,or->...o", x, self.a, self.b)
        return result


def lora_model():
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Lora(WIDTH, VOCABULARY, rank=2))


def encoder(norm_first=False):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 32, 0.0, "gelu", batch_first=True, norm_first=norm_first)
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), layer, nn.Linear(WIDTH, VOCABULARY))


def pre_norm_encoder():
    return encoder(norm_first=True)
