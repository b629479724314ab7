"""The encoder classifier in training."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load, save_file
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, BertConfig

from sdoh_ray.data.labelled import Example
from sdoh_ray.labels import BINARY
from sdoh_ray.models.encoder import EncoderConfig, Inputs
from sdoh_ray.models.folder import TOKENIZER, WEIGHTS
from sdoh_ray.models.network import Network
from sdoh_ray.models.windows import windowed
from sdoh_ray.training.job import Job
from sdoh_ray.training.learner import Learner, highest, tag_loss
from sdoh_ray.training.settings import EncoderSettings


class EncoderLearner(Learner):
    def __init__(self, job: Job, settings: EncoderSettings) -> None:
        super().__init__()
        self.job = job
        self.title = "Binary encoder gate" if job.labels == BINARY else "Multilabel encoder"
        pretrained = job.base.fetch() if job.base else None
        if job.start:
            self.config, tokenizer = job.start.config, Tokenizer.from_str(job.start.tokenizer)
        else:
            self.config, tokenizer = _new_config(job, settings, pretrained)
        self.tokenizer = windowed(tokenizer, self.config.window)
        self.network = Network(self.config, pretrained)
        self.output_layer = "network.head.output"
        if not settings.transformer_dropout:
            for module in self.network.transformer.modules():
                if isinstance(module, torch.nn.Dropout):
                    module.p = 0.0
        if not pretrained:  # random positions would drown out the words
            torch.nn.init.zeros_(self.network.transformer.embeddings.position_embeddings.weight)
        # Few sentences have a tag. Starting from that saves the first steps.
        torch.nn.init.constant_(self.network.head.output.bias, -2)
        if job.start:
            self.network.load_state_dict(load(job.start.weights), strict=False)

    def forward(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        inputs = Inputs([example.text for example in examples], self.tokenizer, self.config, self.job.annotate)
        logits = self.network.run(inputs.batch(np.arange(len(inputs.lengths))))
        logits = highest(logits, inputs.firsts)
        return tag_loss(logits, examples, self.job.labels), logits

    def save(self, folder: Path, weights: dict[str, Tensor], thresholds: list[float]) -> None:
        config = self.config.model_copy(update={"thresholds": thresholds})
        if config.lora_rank and config.base and config.base.revision:
            tensors = {name.removeprefix("network."): tensor.half() for name, tensor in weights.items()}
        else:  # there is no hub model to lean on, so the folder holds every weight
            self.load_state_dict(weights, strict=False)
            if config.lora_rank:
                self.network.merge_adapter()
            tensors = self.network.state_dict()
            config = config.model_copy(update={"base": None, "lora_rank": 0})
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / WEIGHTS)
        self.tokenizer.save(str(folder / TOKENIZER), pretty=False)
        config.write(folder)


def _new_config(job: Job, settings: EncoderSettings, pretrained: Path | None) -> tuple[EncoderConfig, Tokenizer]:
    if pretrained:
        tokenizer = _reading_tick_boxes(AutoTokenizer.from_pretrained(pretrained).backend_tokenizer)
        transformer = AutoConfig.from_pretrained(pretrained)
    else:
        tokenizer = _word_tokenizer([example.text for example in job.split.train])
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
        transformer = BertConfig(vocab_size=tokenizer.get_vocab_size(), **sizes)
    config = EncoderConfig(
        labels=job.labels,
        thresholds=[],
        transformer=transformer.to_diff_dict(),
        base=job.base,
        features=job.features,
        **settings.model_dump(include={"lora_rank", "head", "window"}),
    )
    return config, tokenizer


def _reading_tick_boxes(tokenizer: Tokenizer) -> Tokenizer:
    """BERT's vocabulary has no tick boxes, so a ticked one and an empty one would be the same unknown token."""
    steps = [normalizers.Replace(Regex(boxes), typed) for boxes, typed in (("[☑☒■]", "[x]"), ("[☐□]", "[ ]"))]
    steps.append(normalizers.Replace(Regex("[✓✔]"), "x"))
    tokenizer.normalizer = normalizers.Sequence([*steps, *filter(None, [tokenizer.normalizer])])
    return tokenizer


def _word_tokenizer(texts: Sequence[str]) -> Tokenizer:
    """For a model with no base: a token for each word that the texts have twice, and one for all the rest."""
    normalizer, splitter = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    counts = Counter(word for text in texts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text)))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(word for word, n in counts.most_common(8000) if n > 1)]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer
