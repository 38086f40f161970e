# Each target has its own stop, and its own geometry if they are unlike. Heavier stones count for more.
data:
  train: diamonds.csv.gz
  target: [price, depth]
  drop: [table]
  weight: carat
  test: 0.8
model: {lengthscale: per_feature}
coverage: 0.9  # adds lower and upper bounds to predictions.csv
std: true  # and standard deviations
output: runs/several-targets
