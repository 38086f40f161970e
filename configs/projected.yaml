# A small model that predicts quickly. With n_centers left out, centres grow while held-out error improves.
data: {train: diamonds.csv.gz, target: price, test: 0.2}
model: {solver: projected, n_centers: 1000, max_time: 60, max_memory: 1GB}
output: runs/projected
