"""The PyTorch side of torch_parity.rs: reads cases as JSON, and writes what autograd makes of them.

It computes in float64, so that the reference does not vary with the CPU.
"""

import json
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def embed(rows: Tensor, case: dict[str, Any], single_fields: int, multi_fields: int) -> Tensor:
    """Returns [examples, fields, row width], with the averaged bags after the single fields."""
    examples, width = len(case["labels"]), rows.shape[1]
    index, first_member = torch.tensor(case["index"]), examples * single_fields
    fields = rows[index[:first_member]].view(examples, single_fields, width)
    if multi_fields == 0:
        return fields
    offsets = torch.tensor(case["bag_offsets"])
    bags = functional.embedding_bag(
        index[first_member:], rows, offsets, mode="mean", include_last_offset=True
    )
    return torch.cat([fields, bags.view(examples, multi_fields, width)], 1)


def perceptron(values: Tensor, layers: list[Tensor], hidden: list[int]) -> Tensor:
    for number, (layer, width) in enumerate(zip(layers, [*hidden, 1], strict=True)):
        if number > 0:
            values = values.relu()
        values = values @ layer[:-width].view(-1, width) + layer[-width:]
    return values.squeeze(1)


def step(
    kind: str, single_fields: int, multi_fields: int, hidden: list[int], case: dict[str, Any]
) -> dict[str, Any]:
    rows = torch.tensor(case["rows"], requires_grad=True)
    layers = [torch.tensor(layer, requires_grad=True) for layer in case["layers"]]
    fields = embed(rows.view(-1, case["row_width"]), case, single_fields, multi_fields)
    vectors = fields[:, :, 1:]

    logits = fields[:, :, 0].sum(1)
    if kind != "Lr":
        logits = logits + 0.5 * (vectors.sum(1).square().sum(1) - vectors.square().sum((1, 2)))
    if kind == "DeepFm":
        logits = logits + perceptron(vectors.flatten(1), layers, hidden)
    else:
        logits = logits + layers[0]

    loss = functional.binary_cross_entropy_with_logits(logits, torch.tensor(case["labels"]))
    row_gradients, *layer_gradients = torch.autograd.grad(loss, [rows, *layers])
    return {
        "logits": logits.tolist(),
        "loss": loss.item(),
        "layer_gradients": [gradient.tolist() for gradient in layer_gradients],
        "row_gradients": row_gradients.tolist(),
    }


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    print(json.dumps([step(**request) for request in json.load(sys.stdin)]))
