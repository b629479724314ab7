# The multilabel encoder of Landes et al. The batch size and the head are those of the authors' code.
base: FacebookAI/roberta-base
binary: false
epochs: 40
learning_rate: 1.0e-5
batch_size: 50
window: 512
head: {kernel: 6, stride: 2, padding: 1, pooling: 2, dropout: 0.3}
gpus_per_worker: 0.25
keep_best: loss
