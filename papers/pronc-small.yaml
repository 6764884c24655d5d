# The rows of pronc.yaml on the built-in sample. It checks the set-up, and its figures mean little.
train-per-class: 16
test-per-class: 10
tasks: 2
epochs: 1
seeds: [0]
sweep:
  - buffer-size: &buffers [20, 50]
    method: [er, icarl, gem, der, derpp]
  - {buffer-size: *buffers, method: co2l, method.head-epochs: 2}
  - {buffer-size: *buffers, method: csrel, method.rounds: 2, method.steps: 2, method.reference-epochs: 1}
  - buffer-size: *buffers
    method: [nct, pronc]
table.columns: buffer-size
table.metrics: [class-il, task-il]
names:
  er: ER
  icarl: iCaRL
  gem: GEM
  der: DER
  derpp: DER++
  co2l: Co2L
  csrel: CSReL
  nct: NCT
  pronc: ProNC
