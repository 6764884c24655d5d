# The rows of stability.yaml on the built-in sample. It checks the set-up, and its figures mean little.
preset: cifar100-stability
dataset: fashion-sample
model: mlp
train-per-class: 16
test-per-class: 10
tasks: 2
epochs: 2
seeds: [0]
sweep:
  schedule: [constant, intra-task, continuous]
  method: [finetune, agem, gem]
table.columns: schedule
table.metrics: [task-il]
names:
  schedule constant: constant
  schedule intra-task: intra-task decay
  schedule continuous: continuous decay
  finetune: Fine-tuning
  agem: A-GEM
  gem: GEM
