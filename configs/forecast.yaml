# The latest fifth of the readings is the test set, and the fit is validated forwards in time.
data: {train: readings.csv, target: power, id: reading, time: time, test: 0.2}
coverage: 0.9
output: runs/forecast
