# LoRA over a 6-layer encoder, for two epochs: quick enough to cross-validate on a laptop.
base: sentence-transformers/all-MiniLM-L6-v2
lora_rank: 8
epochs: 2
batch_size: 16
learning_rate: 2.0e-3
transformer_dropout: false
gpus_per_worker: 0.25
split: [0.9, 0.1]
