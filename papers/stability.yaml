# Fine-Grained Analysis of Catastrophic Forgetting in Continual Learning via Algorithmic Stability:
# three methods under three schedules. The report also has each one's decomposition of forgetting.
seeds: [0, 1, 2]
sweep:
  preset: [cifar100-stability, mini-imagenet-stability]
  schedule: [constant, intra-task, continuous]
  method: [finetune, agem, gem]
table.columns: schedule
table.metrics: [task-il]
names:
  cifar100: CIFAR-100
  mini-imagenet: MiniImageNet
  schedule constant: constant
  schedule intra-task: intra-task decay
  schedule continuous: continuous decay
  finetune: Fine-tuning
  agem: A-GEM
  gem: GEM
