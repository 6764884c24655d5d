# MIR on Split MNIST with 1,000 samples a task, as in Avalanche's continual-learning-baselines,
# which expect 87. Neither they nor MIR's authors replay the current task.
# er takes one mean over both batches where mir adds two, so its rate is twice as high.
dataset: mnist
model: papers.networks:dropout_mlp
train-per-class: 500
epochs: 1
batch-size: 10
buffer-size: 500
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
sweep:
  - {method: mir, lr: 0.05, method.candidates: 50, replay-old-only: [true, false]}
  - {method: er, lr: 0.1, replay-old-only: [true, false]}
table.metrics: [class-il]
names: {mir: MIR, er: ER}
