# Rows with no target take part as in Theorem 2.3, but only if that wins on held-out rows.
data: {train: readings.csv, target: power, id: reading, unlabeled: true, test: 0.2}
output: runs/unlabeled
