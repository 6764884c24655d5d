# PyCIL's ImageNet-100: ResNet-18 from random weights, with 2,000 exemplars in ten tasks of ten
# classes, or with 20 of each class after a first task of 50. The presets hold PyCIL's recipes.
# --dataset is a folder with train/ and val/, each with a folder for each of the 100 classes.
dataset: data/imagenet-100
model: resnet18.tv_in1k
weights: random
image-size: 224
aspect: crop
crop-share: 0.875
interpolation: bilinear
augment-policy: resized-crop
flip: true
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
class-seed: 1993
increment: 10
seeds: [0, 1, 2]
sweep:
  - preset: &recipes
      - cifar100-icarl-2000
      - cifar100-bic-2000
      - cifar100-wa-2000
      - cifar100-dernet-2000
      - cifar100-foster-2000
  - preset: *recipes
    base-classes: 50
    buffer-per-class: 20
table.metrics: [average-incremental, accuracy]
names:
  icarl: iCaRL
  bic: BiC
  wa: WA
  dernet: DER-net
  foster: FOSTER
