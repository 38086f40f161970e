# The stopping rule of Theorem 2.2. M is in dollars, like the target. Leave out s, D or M to have them estimated.
data: {train: diamonds.csv.gz, target: price, features: [carat], test: 0.5}
model:
  kernel: gaussian
  lengthscale: 1
  stopping: {r: 1, s: 0.25, D: 1, M: 1500, gamma: 0.1, tau: 1.6}
output: runs/theorem
