# Mai et al., Supervised Contrastive Replay (CVPR workshops 2021), on CIFAR-100. With the three
# memories they have ER 11.2 / 14.6 / 21.0, MIR 11.7 / 14.9 / 21.6 and SCR 26.6 / 32.8 / 37.8, as
# others quote their Table 1.
# er takes one mean over both batches where theirs adds two, so its rate is twice theirs.
seeds: [0, 1]
sweep:
  - preset: cifar100-mir-5000
    method: er
    lr: 0.2
    buffer-size: &sizes [1000, 2000, 5000]
    class-seed: &orders [0, 1, 2, 3, 4]
  - preset: [cifar100-mir-5000, cifar100-scr-5000]
    buffer-size: *sizes
    class-seed: *orders
table.metrics: [class-il]
names: {cifar100: CIFAR-100, er: ER, mir: MIR, scr: SCR}
