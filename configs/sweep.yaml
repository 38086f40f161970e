# Four fits on data loaded once. leaderboard.csv ranks them by held-out error, never by the test rows.
data: {train: diamonds.csv.gz, target: price, test: 0.95}
sweep:
  kernel: [gaussian, matern32]
  lengthscale: [shared, auto]
output: runs/sweep
