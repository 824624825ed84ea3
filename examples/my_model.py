import torch
from torch import nn

from elastic.profiler import Recipe

VOCABULARY, WIDTH = 1000, 128


def make_model() -> nn.Module:
    layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=512, batch_first=True)
    return nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH),
        nn.TransformerEncoder(layer, num_layers=2),
        nn.Linear(WIDTH, VOCABULARY),
    )


def build(seq_len: int = 64) -> Recipe:
    def batches(local_batch: int):  # a DataLoader would do as well
        while True:
            yield torch.randint(VOCABULARY, [local_batch, seq_len])

    def loss(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    return Recipe(
        model=make_model,
        batches=batches,
        loss=loss,
        optimizer=lambda model: torch.optim.AdamW(model.parameters()),
        tokens_per_sample=seq_len,
    )
