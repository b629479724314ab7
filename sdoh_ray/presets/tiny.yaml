# A one-layer encoder from random weights. It needs no download and trains in seconds: for tests.
epochs: 15
learning_rate: 1.0e-3
head_learning_rate: 5.0e-3
batch_size: 16
transformer_dropout: false
head: {kernel: 1, padding: 0}
checkpoint_seconds: 3
gpus_per_worker: 0.25
split: [0.9, 0.1]
