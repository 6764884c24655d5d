# Arani, Sarfraz and Zonooz, Learning Fast, Learning Slow (ICLR 2022): Split MNIST, 500 stored.
preset: mnist-clser-500
seeds: [0, 1, 2, 3, 4]
published: {class-il: 92.05, task-il: 98.95, source: "NeurAI-Lab/CLS-ER, README"}
table.metrics: [class-il, task-il]
names: {clser: CLS-ER}
