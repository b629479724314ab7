"""Stand-ins for RoBERTa-base, Llama 3.1 8B and the sentences of notes, made without a download."""

import csv
from pathlib import Path

import numpy as np
import torch
from common import ROOT
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    RobertaConfig,
    RobertaModel,
)

from sdoh_ray.models.torch_setup import best_device

ROBERTA_BASE = {
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "vocab_size": 50_265,
    "max_position_embeddings": 514,
    "type_vocab_size": 1,
    "layer_norm_eps": 1e-5,
}
LLAMA_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500_000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
VOCABULARY = 4000
SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}  # RoBERTa's 0, 1 and 2
TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 8,
    "vocab_size": VOCABULARY,
    "initializer_range": 0.1,
}

# A gamma distribution fitted to the sentences of the public sample notes, under RoBERTa's own tokenizer.
MEAN_TOKENS, DEVIATION = 19.2, 11.9


class Text:
    """A byte-level BPE tokenizer like both models', trained on the written sentences, and sentences cut from those."""

    def __init__(self) -> None:
        written = []
        for path in sorted((ROOT / "sdoh_ray" / "written").glob("*.csv")):
            with path.open(newline="", encoding="utf-8") as file:
                written += [" " + " ".join(row["text"].split()) for row in csv.DictReader(file)]
        self.tokenizer = Tokenizer(models.BPE())
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=VOCABULARY,
            special_tokens=list(SPECIAL.values()),
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        self.tokenizer.train_from_iterator(written, trainer)
        self.tokens = [token for encoding in self.tokenizer.encode_batch_fast(written) for token in encoding.ids]
        self.random = np.random.default_rng(0)

    def sentences(self, count: int) -> list[str]:
        """New ones at each call, with the token counts of notes. All differ, since copies are scored only once."""
        found: dict[str, None] = {}
        while wanted := count - len(found):
            lengths = self.random.gamma((MEAN_TOKENS / DEVIATION) ** 2, DEVIATION**2 / MEAN_TOKENS, wanted)
            starts = self.random.integers(len(self.tokens), size=wanted)
            cuts = [self.tokens[start : start + round(length)] for start, length in zip(starts, lengths, strict=True)]
            found |= dict.fromkeys(filter(None, map(str.strip, self.tokenizer.decode_batch(cuts))))
        return list(found)

    def save_tokenizer(self, folder: Path, template: str) -> None:
        tokenizer = Tokenizer.from_str(self.tokenizer.to_str())
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 2)])
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=512, **SPECIAL).save_pretrained(folder)


def write_roberta(folder: Path, shape: dict, text: Text) -> Path:
    torch.manual_seed(0)
    with best_device():
        RobertaModel(RobertaConfig(**shape)).save_pretrained(folder)
    text.save_tokenizer(folder, "<s> $A </s>")
    return folder


def write_llama(folder: Path, shape: dict, text: Text) -> Path:
    """All but its weights, which `random_llama` makes where they are used."""
    LlamaConfig(**shape, bos_token_id=0, eos_token_id=2).save_pretrained(folder)
    text.save_tokenizer(folder, "<s> $A")
    return folder


def random_llama(base: Path, dtype: torch.dtype, device_map: object = None) -> PreTrainedModel:
    """In place of `load_base`. Like a checkpoint, it holds the same bf16 numbers at every call, whatever `dtype` is."""
    torch.manual_seed(0)
    with best_device():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base), dtype=torch.bfloat16)
    return model.float() if dtype == torch.float32 else model
