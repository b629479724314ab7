# A labeller like `starter`'s: a LoRA adapter and head over a 12-layer encoder. Minutes on a laptop.
base: intfloat/e5-small-v2
lora_rank: 24
epochs: 4
learning_rate: 8.0e-4
transformer_dropout: false
gpus_per_worker: 0.25
split: [0.94, 0.06]
