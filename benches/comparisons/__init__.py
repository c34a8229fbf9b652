"""One module for each comparison. Its `COMPARISON` has the shape that comparison.py defines."""
