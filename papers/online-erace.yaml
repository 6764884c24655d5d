# Caccia et al., New Insights on Reducing Abrupt Representation Change in Online Continual Learning
# (ICLR 2022), Table 2: ER-ACE 25.8, ER 19.8, MIR 20.6 and DER++ 15.1. They report the better of
# the runs with and without augmentation, and hold out 5% of the training samples.
# er takes one mean over both batches where theirs adds two, so its rate is twice theirs.
preset: cifar100-mir-5000
tasks: 20
train-per-class: 475
buffer-size: 10000
standardize: true
mean: [0.5]
std: [0.5]
seeds: [0, 1]
sweep:
  - {method: [erace, mir, derpp], augment: [false, true], class-seed: &orders [0, 1, 2, 3, 4]}
  - {method: er, lr: 0.2, augment: [false, true], class-seed: *orders}
table.columns: [augment]
table.metrics: [class-il, forgetting]
names: {cifar100: CIFAR-100, erace: ER-ACE, mir: MIR, derpp: DER++, er: ER}
