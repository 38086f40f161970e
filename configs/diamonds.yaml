# The price of a diamond from its size and grades. The data's credit is in README.md here.
data: {train: diamonds.csv.gz, target: price, test: 0.2}
model: {kernel: matern32}
output: runs/diamonds
