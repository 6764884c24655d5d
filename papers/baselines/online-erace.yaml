# Caccia et al., New Insights on Reducing Abrupt Representation Change in Online Continual Learning
# (ICLR 2022): one pass over CIFAR-100 in its sorted order, less the 5% that they hold out.
# Each method has the rate, weights and augmentation that won on their validation data, by
# sweeps/hp_result_final.csv in pclucas14/AML. As there, only MIR leaves out the current task.
# er takes one mean over both batches where theirs adds two, so its rate is twice theirs.
# Their DER++ normalises both replayed batches as one, and ours each alone, as DER++'s own authors
# do. Their released test runs hold nothing out. bench/accuracy/online_peer.py compares the steps.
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
sweep:
  - {method: er, lr: 0.2}
  - {method: erace, lr: 0.1}
  - {method: derpp, lr: 0.01, method.alpha: 0.25, method.beta: 1, augment: true, flip: true}
  - {method: mir, lr: 0.1, method.candidates: 50, replay-old-only: true}
published:
  - method: er
    class-il: 19.8 ± 0.4
    source: &source Caccia et al. (2022), Table 2, with the standard error of ten runs
  - {method: erace, class-il: 25.8 ± 0.4, source: *source}
  - {method: derpp, class-il: 15.1 ± 0.4, source: *source}
  - {method: mir, class-il: 20.6 ± 0.5, source: *source}
table.metrics: [class-il, forgetting]
names: {cifar100: CIFAR-100, er: ER, erace: ER-ACE, derpp: DER++, mir: MIR}
