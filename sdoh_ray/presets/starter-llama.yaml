# A small model of Llama's architecture, with a multilabel head. It trains on a laptop.
kind: llm
base: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 16
lora_dropout: 0
epochs: 1
batch_size: 16
learning_rate: 6.0e-4
head_learning_rate: 1.0e-3
split: [0.9, 0.1]
