# The rows of refresh.yaml on the built-in sample. It checks the set-up, and its figures mean little.
train-per-class: 16
test-per-class: 10
tasks: 2
epochs: 1
buffer-size: 50
seeds: [0]
sweep:
  - method: [finetune, joint, agem]
  - method: [ewc, cpr, lwf, er, derpp]
    refresh: [none, diagonal]
table.metrics: [class-il, task-il]
names:
  finetune: Fine-tuning
  joint: Joint training
  agem: A-GEM
  ewc: Online EWC
  cpr: CPR
  lwf: LwF
  er: ER
  derpp: DER++
  refresh diagonal: with refresh
