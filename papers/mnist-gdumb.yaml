# Prabhu, Torr and Dokania, GDumb (ECCV 2020), on MNIST. Their code's README has 89.1, 90.2, 91.9
# and 97.8 for these rows. It reports the best epoch on the test set, and we the last.
# The last network depends only on the memory, so one task stands for the five, as in their code.
preset: mnist-gdumb-500
tasks: 1
augment: true
crop-padding: 4
flip: false
method.cutmix: 0
mean: [0.1307]
std: [0.3081]
weight-decay: 1e-6
clip-norm: 10
seeds: [0, 1, 2]
sweep:
  - {model: "papers.networks:gdumb_100", buffer-size: [300, 500]}
  - {model: "papers.networks:gdumb_400", buffer-size: [500, 4400]}
table.metrics: [class-il]
names: {gdumb: GDumb}
