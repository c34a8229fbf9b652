"""Models and trainers from PyPI, unedited, in one plain process or as the ranks of a job.

Each case takes a `World`, and returns tensors that must agree.
"""
