# The stability paper's study, cut to fit a CPU:
#   clkernels run --config bench/accuracy/stability.yaml --dataset FILE && clkernels report runs/stability
preset: cifar100-stability
model: mlp
image-size: 16
train-per-class: 50
test-per-class: 50
steps: 64  # 8 epochs of 500 samples
lr: 0.03
buffer-size: 640
replay-size: 64
seeds: [0, 1, 2]
sweep:
  - schedule: &schedules [constant, intra-task, continuous]
    method: [finetune, agem, gem]
  - schedule: *schedules
    lr: [0.01, 0.1]
  - schedule: *schedules
    steps: [16, 32]
  - schedule: *schedules
    train-per-class: [15, 200]
