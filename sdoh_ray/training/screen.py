"""Fit the screen to a labeller's scores."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

from sdoh_ray.cascade import Stage
from sdoh_ray.labels import LabelSet
from sdoh_ray.models.devices import pad
from sdoh_ray.models.encoder import Encoder
from sdoh_ray.models.folder import TOKENIZER, WEIGHTS, write_card
from sdoh_ray.models.hub import Pretrained
from sdoh_ray.models.network import load_network
from sdoh_ray.models.screen import ScreenConfig, word_pieces

EMBEDDINGS = "sentence-transformers/all-MiniLM-L6-v2"  # where no stage is an encoder
WIDTH = 72
MOST_STEPS = 12_000  # more would learn the written sentences by heart, and lose more in notes
BATCH = 96
LONGEST = 256  # pieces of a sentence that training reads
PIECE_DROPOUT = 0.1
NOTE_WEIGHT = 3  # of a sentence of the notes, against a written one
JOINED = 0.3  # of sentences get another joined on, so that a medical setting does not hide a fact
NOISE = 0.4  # on the embeddings, so that a word's neighbours in meaning pass with it


class ScreenNetwork(nn.Module):
    """The table is a projection of pretrained embeddings, so that words never seen here get a fair row."""

    def __init__(self, embeddings: Tensor, outputs: int) -> None:
        super().__init__()
        self.embeddings = functional.normalize(embeddings - embeddings.mean(dim=0), dim=1) * 8
        self.projection = nn.Sequential(
            nn.Linear(embeddings.shape[1], 256), nn.GELU(), nn.Linear(256, WIDTH), nn.ReLU()
        )
        self.convolution = nn.Linear(3 * WIDTH, WIDTH)
        self.hidden = nn.Linear(2 * WIDTH, 128)
        self.output = nn.Linear(128, outputs)

    def forward(self, pieces: Tensor, owners: Tensor, sentences: int) -> Tensor:
        """`pieces` are those of all sentences, end to end, and `owners` says whose each is."""
        distinct, places = pieces.unique(return_inverse=True)
        embeddings = self.embeddings[distinct]
        rows = self.projection(embeddings + torch.randn_like(embeddings) * NOISE)[places]
        before, after = (rows.roll(shift, 0) * (owners.roll(shift) == owners)[:, None] for shift in (1, -1))
        rows = torch.cat([rows, self.convolution(torch.cat([before, rows, after], dim=1)).relu()], dim=1)
        offsets = torch.searchsorted(owners, torch.arange(sentences))
        pooled = functional.embedding_bag(torch.arange(len(rows)), rows, offsets, mode="max")
        return self.output(self.hidden(functional.dropout(pooled, 0.1, self.training)).relu())


def fit_screen(
    folder: Path, sentences: pa.Array, is_written: np.ndarray, scores: np.ndarray, labels: LabelSet, stages: list[Stage]
) -> None:
    """Write a screen that ranks sentences as `scores`, the labeller's per category, do."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # or the gradients of unused units slow a CPU down
    random = np.random.default_rng(0)
    tokenizer, embeddings = _pretrained_pieces(stages)
    pieces, offsets = word_pieces(sentences, tokenizer, {})
    rows = [row[:LONGEST].tolist() for row in np.split(pieces, offsets[1:-1])]

    # A near miss shows where findings lie, so the labeller's doubts are magnified.
    wanted = torch.sigmoid((torch.from_numpy(scores).float().logit(1e-6) + 3) / 1.5)
    plain = np.where(is_written, 1, NOTE_WEIGHT)
    interest = plain * wanted.amax(dim=1).double().numpy()
    weights = interest / interest.sum() + plain / plain.sum()  # half the draws go to the few that matter
    steps = min(MOST_STEPS, 200 + len(rows) // 3)
    network = ScreenNetwork(embeddings, scores.shape[1])
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, pct_start=0.1)
    for batch in random.choice(len(rows), (steps, BATCH), p=weights / weights.sum()):
        others, joined = random.choice(len(rows), BATCH), random.random(BATCH) < JOINED
        ids, mask = pad([rows[i] + rows[j] * both for i, j, both in zip(batch, others, joined.tolist(), strict=True)])
        target = torch.maximum(wanted[batch], wanted[others] * torch.from_numpy(joined)[:, None])
        mask &= random.random(mask.shape) >= PIECE_DROPOUT
        logits = network(torch.from_numpy(ids[mask]), torch.from_numpy(mask).nonzero()[:, 0].contiguous(), BATCH)
        _loss(logits, target).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    folder.mkdir(parents=True)
    tensors = {name: p.detach() for name, p in network.named_parameters() if not name.startswith("projection")}
    save_file(tensors | {"table": network.projection(network.embeddings).half().detach()}, folder / WEIGHTS)
    tokenizer.save(str(folder / TOKENIZER), pretty=False)
    categories = LabelSet(categories=dict.fromkeys(labels.categories))
    ScreenConfig(labels=categories, thresholds=[0.5] * scores.shape[1]).write(folder)
    write_card(folder, "Screen", {"Data": f"Fitted to a labeller's scores on {len(rows):,} sentences."})


def _loss(logits: Tensor, target: Tensor) -> Tensor:
    """A miss costs more than a false alarm, and it is the highest score that passes a sentence."""
    each = functional.binary_cross_entropy_with_logits(logits, target, pos_weight=torch.tensor(3.0))
    return each + 0.3 * functional.binary_cross_entropy_with_logits(logits.amax(dim=1), target.amax(dim=1))


def _pretrained_pieces(stages: list[Stage]) -> tuple[Tokenizer, Tensor]:
    if encoder := next((stage for stage in stages if isinstance(stage, Encoder)), None):
        tokenizer = Tokenizer.from_file(str(encoder.folder / TOKENIZER))
        transformer = load_network(encoder.folder).transformer
    else:
        folder = Pretrained.pin(EMBEDDINGS).fetch()
        tokenizer = AutoTokenizer.from_pretrained(folder).backend_tokenizer
        transformer = AutoModel.from_pretrained(folder)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, transformer.get_input_embeddings().weight.detach().float()
