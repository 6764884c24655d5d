# ER with refresh learning and with ProNC, in the setting of online-erace.yaml. Neither paper has
# this setting. Each row gets four candidates on validation data, and all rows share their seeds.
# A candidate trains on 30% of the images, which makes it three times as quick.
dataset: cifar100
model: slim-resnet18
tasks: 20
train-per-class: 475
epochs: 1
batch-size: 10
buffer-size: 10000
standardize: true
mean: [0.5]
std: [0.5]
augment: false
seeds: [0, 1, 2, 3, 4]
method: er
sweep:
  - {refresh: none, add: ["", pronc]}
  - {refresh: diagonal, add: ""}
tune:
  - {refresh: none, add: "", lr: [0.02, 0.05, 0.1, 0.2]}
  - {refresh: diagonal, add: "", lr: &rates [0.02, 0.1], refresh.lr: [0.003, 0.03]}
  - {refresh: none, add: pronc, lr: *rates, pronc.align: 18, pronc.distill: 170}
  - {refresh: none, add: pronc, lr: *rates, pronc.align: 5, pronc.distill: 50}
tune.validation: 0.7
table.metrics: [class-il, task-il]
names: {cifar100: CIFAR-100, er: ER, refresh diagonal: with refresh, add pronc: with ProNC}
