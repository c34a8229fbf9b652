"""Compares the ranks' dense weights, which a script can move apart in ways that no hook sees."""

import torch
from torch import Tensor

from ..._errors import InvalidError
from .job_state import JobState

# Each of the first steps is checked. Later, this many go by for every million weights.
_INTERVAL = 16
_PART_VALUES = 1 << 20


def check_weights_if_due(job: JobState) -> None:
    steps = job.checksum.steps
    if job.collectives.size == 1 or (steps > _INTERVAL and steps % _INTERVAL):
        return
    trained = [parameter for parameter in job.reducer.parameters if parameter.requires_grad]
    millions = sum(parameter.numel() for parameter in trained) // 1_000_000
    if trained and (steps <= _INTERVAL or steps % (_INTERVAL * max(millions, 1)) == 0):
        _check(job, trained)


@torch.no_grad()
def _check(job: JobState, parameters: list[torch.nn.Parameter]) -> None:
    own = torch.stack([_fingerprint(parameter) for parameter in parameters]).nan_to_num(0, 0, 0)
    call = job.checksum.call_name("the weights")
    most, negated_least = job.ranks.allreduce(torch.stack([own, -own]), "max", call)
    spreads = (most + negated_least).amax(1).tolist()
    norms = most[:, 1].tolist()
    for parameter, spread, norm in zip(parameters, spreads, norms, strict=True):
        # Different kinds of CPU may round an optimizer's arithmetic differently.
        if spread > (0.1 if parameter.element_size() < 4 else 3e-4) * norm + 1e-6:
            named = (pair for model in job.models for pair in model.named_parameters())
            name = next((name for name, other in named if other is parameter), "a parameter")
            raise InvalidError(
                f"{name} differs between the ranks after step {job.checksum.steps}, so something "
                "changes it, its gradient or its optimizer on each rank alone; do that alike on "
                "all ranks, also with the same random numbers"
            )


def _fingerprint(parameter: Tensor) -> Tensor:
    """The sum and the norm. Taken in parts, they need no wider copy of a large weight."""
    total = torch.zeros(2, dtype=torch.float64, device=parameter.device)
    for part in parameter.detach().reshape(-1).split(_PART_VALUES):
        values = part.double()
        total += torch.stack([values.sum(), values.dot(values)])
    return torch.stack([total[0], total[1].sqrt()]).cpu()
