# Wang, Li, Shen and Huang, A Unified and General Framework for Continual Learning (ICLR 2024):
# each method with and without refresh learning. The presets hold each data set's recipe.
seeds: [0, 1, 2, 3, 4]
buffer-size: 500
sweep:
  - preset: &data [cifar10-derpp-500, cifar100-derpp-500, tiny-imagenet-derpp-500]
    method: [finetune, joint, agem]
  - preset: *data
    method: [ewc, cpr, lwf, er, derpp]
    refresh: [none, diagonal]
table.metrics: [class-il, task-il]
names:
  cifar10: CIFAR-10
  cifar100: CIFAR-100
  tiny-imagenet: Tiny-ImageNet
  finetune: Fine-tuning
  joint: Joint training
  agem: A-GEM
  ewc: Online EWC
  cpr: CPR
  lwf: LwF
  er: ER
  derpp: DER++
  refresh diagonal: with refresh
