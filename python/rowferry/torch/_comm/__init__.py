"""Collectives on tensors, and what keeps the ranks making the same ones. See `collectives`."""
