# ImageNet-A: 200 classes in tasks of 20, as in EASE's code.
# --dataset is LAMDA-PILOT's folder, with train/ and test/. The model is a ViT-B/16 trained on
# ImageNet-21k, and no sample is stored. APER and the prompt methods keep their CIFAR-100 recipes.
dataset: data/imagenet-a
model: vit_base_patch16_224.augreg_in21k
standardize: false
aspect: crop
crop-share: 0.875
augment-policy: resized-crop
crop-area: 0.05
flip: true
class-seed: 1993
increment: 20
seeds: [0, 1, 2]
sweep:
  - method: [ncm, ranpac]
  - preset: [cifar100-l2p, cifar100-dualprompt, cifar100-coda, cifar100-aper]
  - {preset: cifar100-ease, lr: 0.05, batch-size: 32, weight-decay: 0.005}
published:
  - method: ease
    average-incremental: 65.34
    accuracy: 55.04
    source: sun-hailong/CVPR24-Ease, logs/
table.metrics: [average-incremental, accuracy]
names:
  ncm: SimpleCIL
  ranpac: RanPAC without an adapter
  l2p: L2P
  dualprompt: DualPrompt
  coda: CODA-Prompt
  aper: APER
  ease: EASE
