# A diamond's cut from its proportions. Labels may be text or whole numbers.
data: {train: diamonds.csv.gz, target: cut, features: [depth, table, x, y, z], test: 0.8}
task: classification
output: runs/classification
