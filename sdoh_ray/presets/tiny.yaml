# A one-layer encoder from random weights. It needs no download and trains in seconds: for tests.
epochs: 12
learning_rate: 3.0e-3
batch_size: 16
head: {channels: 64}
checkpoint_seconds: 3
gpus_per_worker: 0.25
