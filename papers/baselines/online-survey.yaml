# Soutif-Cormerais et al., A Comprehensive Empirical Evaluation on Online Continual Learning (2023):
# ER with three steps on each batch of CIFAR-100, less the 5% that they hold out.
# Their ER takes one mean, as ours does, but its memory is class-balanced and ours a reservoir.
dataset: cifar100
model: slim-resnet18
method: er
tasks: 20
train-per-class: 475
epochs: 1
batch-size: 10
steps-per-batch: 3
lr: 0.0599
buffer-size: 2000
augment: true
flip: true
mean: [0.5071, 0.4865, 0.4409]
std: [0.2673, 0.2564, 0.2762]
seeds: [0]
sweep:
  class-seed: [0, 1, 2, 3, 4]
published: {class-il: 28.15 ± 1.22, source: "AlbinSou/ocl_survey, results/"}
table.metrics: [class-il, forgetting]
names: {cifar100: CIFAR-100, er: ER}
