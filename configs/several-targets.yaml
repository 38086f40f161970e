# Both targets share the passes, and each has its own stop. Heavier stones count for more.
data:
  train: diamonds.csv.gz
  target: [price, depth]
  drop: [table]
  weight: carat
  test: 0.8
model: {lengthscale: per_feature}
coverage: 0.9  # adds lower and upper bounds to predictions.csv
output: runs/several-targets
