# The first two layers of a small model of Llama's architecture: for tests.
kind: llm
base: HuggingFaceTB/SmolLM2-135M-Instruct
layers: 2
lora_rank: 8
lora_dropout: 0
epochs: 2
batch_size: 16
learning_rate: 1.0e-2
head_learning_rate: 5.0e-3
checkpoint_seconds: 3
split: [0.9, 0.1]
