"""The data sets that have a name. Listing them loads no torch."""

DATASETS = {
    "fashion-sample": "built in: 430 images of each Fashion-MNIST class",
    "mnist": "downloaded to --data-dir if missing",
    "fashion-mnist": "downloaded to --data-dir if missing",
    "cifar10": "downloaded to --data-dir if missing",
    "cifar100": "downloaded to --data-dir if missing",
    "tiny-imagenet": "tiny-imagenet-200/ in --data-dir",
    "mini-imagenet": "mini-imagenet/ in --data-dir",
    "imagenet-r": "imagenet-r/ in --data-dir",
    "domainnet": "domainnet/ in --data-dir",
}
