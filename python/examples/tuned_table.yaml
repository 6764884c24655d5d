# Tunes three methods on held-out training samples, then tests each with two buffers.
dataset: fashion-sample
epochs: 1
seeds: [0, 1]
sweep:
  method: [er, der, derpp]
  buffer-size: [50, 200]
  class-seed: [1, 2]
tune:
  lr: [0.03, 0.1]
  method.alpha: [0.1, 0.5]
names:
  er: ER
  der: DER
  derpp: DER++
  fashion-sample: Fashion-MNIST sample
