# The rank, rate, dropout and epochs of Landes et al. For their generative fine-tune, set method=generative.
kind: llm
base: meta-llama/Llama-3.1-8B-Instruct
lora_rank: 64
lora_dropout: 0.1
learning_rate: 5.0e-5
epochs: 3
batch_size: 32
gradient_checkpointing: true
deepspeed: true
checkpoint_seconds: 600
