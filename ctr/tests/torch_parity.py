"""The PyTorch side of torch_parity.rs: reads cases as JSON, and writes what autograd makes of them.

It computes in float64, so that the reference does not vary with the CPU.
"""

import json
import sys
from typing import Any

import numpy as np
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


def mix64(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def kept_units(layer, shape, rate):
    """rowferry's choice, for the step with the seed 7."""
    seed = mix64(7 ^ layer << 32)
    keys = np.array([mix64((seed + place) % 2**64) % 2**32 for place in range(shape[0])], np.uint32)
    bits = keys[:, None] + np.arange(shape[1], dtype=np.uint32) * np.uint32(0x9E3779B9)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    kept = torch.tensor((bits ^ bits >> 16) >= int(rate * (2**32 - 1)))
    assert abs(kept.double().mean() - (1 - rate)) < 0.02
    return kept


def linear(values, layer, width):
    size = values.shape[1] * width
    return values @ layer[:size].view(-1, width) + layer[size : size + width]


def perceptron(values, layers, hidden, norm, dropout, copies):
    """In training, example i counts `copies[i]` times. Also returns the batch's moments."""
    moments = []
    running = layers[-1].detach()[1:] / layers[-1].detach()[0]
    for number, (layer, width) in enumerate(zip(layers, hidden, strict=False)):
        values = linear(values, layer, width)
        gain, shift = layer[-2 * width : -width], layer[-width:]
        if norm == "layer":
            values = functional.layer_norm(values, [width], gain, shift)
        elif norm == "batch":
            mean, variance, running = running.tensor_split([width, 2 * width])
            if copies is not None:
                variance, mean = torch.var_mean(
                    values.repeat_interleave(copies, 0), 0, correction=0
                )
                moments += [mean, variance]
            values = (values - mean) / (variance + 1e-5).sqrt() * gain + shift
        values = values.relu()
        if copies is not None and dropout:
            values = values * kept_units(number, values.shape, dropout) / (1 - dropout)
    return linear(values, layers[len(hidden)], 1).squeeze(1), moments


def step(kind, single_fields, multi_fields, hidden, norm, dropout, case):
    rows = torch.tensor(case["rows"], requires_grad=True)
    layers = [torch.tensor(layer, requires_grad=True) for layer in case["layers"]]
    weights = torch.tensor(case["weights"])
    fields = embed(rows.view(-1, case["row_width"]), case, single_fields, multi_fields)
    vectors = fields[:, :, 1:]
    first = vectors.flatten(1)
    deep = layers[: len(hidden) + 1 + (norm == "batch")]

    logits = fields[:, :, 0].sum(1)
    if kind in ("DeepFm", "Fm"):
        logits = logits + 0.5 * (vectors.sum(1).square().sum(1) - vectors.square().sum((1, 2)))
    if kind == "DcnV2":
        crossed = first
        for layer in layers[len(deep) : -1]:
            crossed = first * linear(crossed, layer, first.shape[1]) + crossed
        logits = logits + crossed @ layers[-1]
    moments = []
    if kind in ("DeepFm", "DcnV2"):
        scored = logits + perceptron(first, deep, hidden, norm, dropout, None)[0]
        output, moments = perceptron(first, deep, hidden, norm, dropout, weights.long())
        logits = logits + output
    else:
        scored = logits = logits + layers[0]

    labels = torch.tensor(case["labels"])
    loss = functional.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")
    loss = loss / weights.sum()
    row_gradients, *gradients = torch.autograd.grad(loss, [rows, *layers], allow_unused=True)
    if moments:
        newest = weights.count_nonzero() * torch.cat([torch.ones(1), *moments])
        gradients[len(deep) - 1] = 0.1 * (deep[-1] - newest)
    return {
        "logits": logits.tolist(),
        "scored": scored.tolist(),
        "loss": loss.item(),
        "layer_gradients": [gradient.tolist() for gradient in gradients],
        "row_gradients": row_gradients.tolist(),
    }


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    print(json.dumps([step(**request) for request in json.load(sys.stdin)]))
