"""The parts of scale.py: the pretend hosts, the job on them, the cost model and the tables."""
