"""The parts of scale.py: the simulated hosts, the job on them, the cost model and the tables."""
