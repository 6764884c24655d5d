# KOPPA: Improving Prompt-based Continual Learning with Key-Query Orthogonal Projection and
# Prototype-based One-Versus-All (arXiv 2311.15414): prompt methods on a ViT-B/16.
# Each sample is classified alone, so KOPPA's row is not expected to reach the paper's figures.
seeds: [0, 1, 2]
method.warm-start: false
sweep:
  - preset: cifar100-koppa
    method: &methods [l2p, dualprompt, coda, hide, koppa]
  - preset: imagenet-r-koppa
    tasks: [5, 10, 20]
    method: *methods
table.metrics: [class-il, forgetting]
names:
  cifar100: CIFAR-100
  imagenet-r: ImageNet-R
  l2p: L2P
  dualprompt: DualPrompt
  coda: CODA-Prompt
  hide: HiDe-Prompt
  koppa: KOPPA
