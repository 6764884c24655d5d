# OmniBenchmark: 300 classes in tasks of 30, as in EASE's code.
# --dataset is LAMDA-PILOT's folder, with train/ and test/. The model is a ViT-B/16 trained on
# ImageNet-21k, and no sample is stored. APER and the prompt methods keep their CIFAR-100 recipes.
dataset: data/omnibenchmark
model: vit_base_patch16_224.augreg_in21k
standardize: false
aspect: crop
crop-share: 0.875
augment-policy: resized-crop
crop-area: 0.05
flip: true
class-seed: 1993
increment: 30
seeds: [0, 1, 2]
sweep:
  - method: [ncm, ranpac]
  - preset: [cifar100-l2p, cifar100-dualprompt, cifar100-coda, cifar100-aper]
  # The authors run a variant here, with one set of adapters, so their figure is not for this row.
  - {preset: cifar100-ease, lr: 0.01, batch-size: 16}
table.metrics: [average-incremental, accuracy]
names:
  ncm: SimpleCIL
  ranpac: RanPAC without an adapter
  l2p: L2P
  dualprompt: DualPrompt
  coda: CODA-Prompt
  aper: APER
  ease: EASE
