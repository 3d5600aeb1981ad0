"""An encoder-decoder with padding, a causal mask and sinusoidal positions."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

PAD, WORDS, WIDTH = 0, 11, 16


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH, padding_idx=PAD)
        self.transformer = nn.Transformer(WIDTH, 2, 1, 2, dim_feedforward=32, dropout=0.0)
        self.generator = nn.Linear(WIDTH, WORDS)
        angles = torch.arange(0, 9).unsqueeze(1) * torch.exp(torch.arange(0, WIDTH, 2) * (-math.log(1e4) / WIDTH))
        table = torch.zeros(9, 1, WIDTH)
        table[:, 0, 0::2], table[:, 0, 1::2] = torch.sin(angles), torch.cos(angles)
        self.register_buffer("positions", table)

    def forward(self, source, target):
        x, y = (self.embedding(ids) * math.sqrt(WIDTH) + self.positions[: ids.size(0)] for ids in (source, target))
        padding = (source == PAD).transpose(0, 1)
        mask = nn.Transformer.generate_square_subsequent_mask(len(target))
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        return self.generator(self.transformer(x, y, tgt_mask=mask, **masks))


def collate(sentences):
    ids = [torch.tensor(each) for each in sentences]
    return pad_sequence(ids, padding_value=PAD), pad_sequence([each.flip(0) for each in ids], padding_value=PAD)


def main(initialise, folder):
    rng, model, losses = np.random.default_rng(0), initialise(Translator()), []
    sentences = [rng.integers(1, WORDS, length) for length in rng.integers(3, 7, 40)]
    optimizer = torch.optim.RMSprop(model.parameters(), lr=2e-3, eps=1e-4)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    for source, target in torch.utils.data.DataLoader(sentences, batch_size=4, collate_fn=collate):
        logits = model(source, target[:-1])
        loss = nn.CrossEntropyLoss(ignore_index=PAD)(logits.reshape(-1, WORDS), target[1:].reshape(-1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        schedule.step(losses[-1])
    return losses
