# Prabhu, Torr and Dokania, GDumb (ECCV 2020). They report the best epoch on the test set, and we
# the last. The last network depends only on the memory, so one task stands for the five.
preset: mnist-gdumb-500
tasks: 1
augment: true
crop-padding: 4
flip: false
method.cutmix: 0
standardize: true
mean: [0.1307]
std: [0.3081]
weight-decay: 1e-6
clip-norm: 10
seeds: [0, 1, 2]
sweep:
  - {model: &narrow "papers.baselines.networks:gdumb_100", buffer-size: [300, 500]}
  - {model: &wide "papers.baselines.networks:gdumb_400", buffer-size: [500, 4400]}
published:
  - model: *narrow
    buffer-size: 300
    class-il: 89.1 ± 0.4
    source: &source drimpossible/GDumb, README
  - {model: *narrow, buffer-size: 500, class-il: 90.2 ± 0.4, source: *source}
  - {model: *wide, buffer-size: 500, class-il: 91.9 ± 0.5, source: *source}
  - {model: *wide, buffer-size: 4400, class-il: 97.8 ± 0.1, source: *source}
table.metrics: [class-il]
names:
  gdumb: GDumb
  model papers.baselines.networks:gdumb_100: width 100
  model papers.baselines.networks:gdumb_400: width 400
