"""The matrices that the solver multiplies by. They hold the points, the weights and the ranks, so that it need not."""
