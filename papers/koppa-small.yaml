# The rows of koppa.yaml on the built-in sample, with a tiny ViT of random weights. It checks the
# set-up, and its figures mean nothing.
model: test_vit
weights: random
image-size: 32
train-per-class: 6
test-per-class: 4
epochs: 1
seeds: [0]
sweep:
  - tasks: &tasks [2, 5]
    method: [l2p, dualprompt, coda]
  - {tasks: *tasks, method: hide, method.refit-epochs: 1, method.router-epochs: 1}
  - {tasks: *tasks, method: koppa}
table.metrics: [class-il, forgetting]
names:
  l2p: L2P
  dualprompt: DualPrompt
  coda: CODA-Prompt
  hide: HiDe-Prompt
  koppa: KOPPA
