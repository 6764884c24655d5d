# Rethinking Continual Learning with Progressive Neural Collapse (arXiv 2505.24254): ProNC beside
# replay methods, with two buffers. All methods take ProNC's recipe for each data set.
seeds: [0, 1, 2]
sweep:
  - preset: &data [cifar100-pronc-200, tiny-imagenet-pronc-200]
    buffer-size: &buffers [200, 500]
    method: [er, icarl, gem, der, derpp, co2l, csrel]
  - {preset: *data, buffer-size: *buffers, method: nct, method.align: 18, method.distill: 170}
  - {preset: *data, buffer-size: *buffers, method: pronc}
table.columns: buffer-size
table.metrics: [class-il, task-il]
names:
  cifar100: CIFAR-100
  tiny-imagenet: Tiny-ImageNet
  buffer-size 200: buffer 200
  buffer-size 500: buffer 500
  er: ER
  icarl: iCaRL
  gem: GEM
  der: DER
  derpp: DER++
  co2l: Co2L
  csrel: CSReL
  nct: NCT
  pronc: ProNC
