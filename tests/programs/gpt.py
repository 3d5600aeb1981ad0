"""A GPT training script: memory-mapped tokens, gradient accumulation, a scaler, and a resume half way."""

import math

import numpy as np
import torch
import torch.nn as nn
from torch.nn import functional as F

VOCABULARY, CONTEXT, WIDTH, HEADS, PARTS = 23, 8, 16, 2, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH, bias=False)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.0))

    def forward(self, x):
        B, T, C = x.size()
        q, k, v = (t.view(B, T, HEADS, -1).transpose(1, 2) for t in self.qkv(self.ln_1(x)).split(C, dim=2))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(y.transpose(1, 2).contiguous().view(B, T, C))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        tables = {"wte": nn.Embedding(VOCABULARY, WIDTH), "wpe": nn.Embedding(CONTEXT, WIDTH)}
        self.body = nn.ModuleDict({**tables, "h": nn.ModuleList([Block(), Block()]), "ln_f": nn.LayerNorm(WIDTH)})
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.body.wte.weight = self.head.weight

    def forward(self, ids, targets):
        x = self.body.wte(ids) + self.body.wpe(torch.arange(ids.size(1), dtype=torch.long, device=ids.device))
        for block in self.body.h:
            x = block(x)
        logits = self.head(self.body.ln_f(x))
        return F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


def build():
    model = GPT().to("cpu")
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95), eps=1e-6, fused=False)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 3, math.cos(n / 8)))
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}


def main(initialise, folder):
    torch.manual_seed(1337)
    torch.backends.cuda.matmul.allow_tf32 = False
    rng, losses, parts = np.random.default_rng(0), [], build()
    rng.integers(0, VOCABULARY, 99).astype(np.uint16).tofile(folder / "train.bin")
    tokens = np.memmap(folder / "train.bin", dtype=np.uint16, mode="r")
    initialise(parts["model"])
    for step in range(10):
        if step == 5:
            torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "ckpt.pt")
            parts, saved = build(), torch.load(folder / "ckpt.pt", map_location="cpu")
            for name, part in parts.items():
                part.load_state_dict(saved[name])
        model, optimizer, schedule, scaler = parts.values()
        for _ in range(PARTS):
            starts = torch.tensor(rng.integers(0, len(tokens) - CONTEXT, 3))
            rows = torch.stack([torch.from_numpy(tokens[i : i + CONTEXT + 1].astype(np.int64)) for i in starts])
            loss = model(rows[:, :-1], rows[:, 1:].contiguous()) / PARTS
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
        schedule.step()
        losses.append(loss.item() * PARTS)
    assert scaler.get_scale() == 2**19
    return losses
