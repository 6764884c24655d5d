# MIR on Split MNIST with 1,000 samples a task, as in Avalanche's continual-learning-baselines.
# Their memory is class-balanced and ours a reservoir. They replay no class of the last batch.
# er takes one mean over both batches where mir adds two, so its rate is twice as high.
dataset: mnist
model: papers.baselines.networks:dropout_mlp
train-per-class: 500
epochs: 1
batch-size: 10
buffer-size: 500
seeds: [0, 1, 2, 3, 4]
sweep:
  - {method: mir, lr: 0.05, method.candidates: 50, replay-old-only: [true, false]}
  - {method: er, lr: 0.1, replay-old-only: true}
published:
  method: mir
  replay-old-only: true
  class-il: 87
  source: ContinualAI/continual-learning-baselines, tests/target_results.csv
table.metrics: [class-il]
names: {mir: MIR, er: ER}
