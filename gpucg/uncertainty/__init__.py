"""How sure a fitted function is: its variance, intervals and probabilities. All of it is worked out on first use."""
