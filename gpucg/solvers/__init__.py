"""One module for each solver, which owns its memory, its cost and its preparation."""
