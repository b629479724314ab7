# A binary gate to put before an LLM: a LoRA adapter and head over a 6-layer encoder.
base: sentence-transformers/all-MiniLM-L6-v2
binary: true
lora_rank: 16
epochs: 2
learning_rate: 1.0e-3
transformer_dropout: false
gpus_per_worker: 0.25
split: [0.9, 0.1]
