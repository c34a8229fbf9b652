"""Writes what `rowferry serve --paddle` needs to take over from a PaddlePaddle 1.8 server.

Copy this file beside your job. Where a server would run its two programs, call instead:

    write_config(*transpiler.get_pserver_programs(endpoint), "server0")

Then start `rowferry serve --listen ENDPOINT --paddle server0/config.json`.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
from paddle import fluid

MODES = ["sync", "async", "async", "geo"]
ROWS = fluid.core.VarDesc.VarType.SELECTED_ROWS
SETTINGS = {
    "sgd": [],
    "momentum": ["mu"],
    "adagrad": ["epsilon"],
    "adam": ["beta1", "beta2", "epsilon"],
}
STATES = {"Velocity": "velocity", "Moment": "moment", "Moment1": "moment1", "Moment2": "moment2"}


def write_config(program: Any, startup: Any, folder: str, saved: str | None = None) -> None:
    """Writes `folder`/config.json, and beside it the values that `startup` gives.

    With `saved`, the folder of a `save_persistables`, the server starts from that instead.
    """
    serve = next(op for op in program.global_block().ops if op.type == "listen_and_serv")
    mode = MODES[serve.attr("distributed_mode")]
    trainers = serve.attr("Fanin")
    executor = fluid.Executor(fluid.CPUPlace())
    scope = fluid.Scope()
    saving = fluid.Program()
    executor.run(startup, scope=scope)

    def save(name: str, file: str) -> None:
        block = saving.global_block()
        path = str(Path(folder, "values", file))
        variable = block.create_var(name=name, persistable=True)
        block.append_op(type="save", inputs={"X": variable}, attrs={"file_path": path})

    variables = []
    for op in (op for block in program.blocks[1:] for op in block.ops):
        if mode == "geo":
            name, gradient = op.input("X")
        elif op.type in SETTINGS:
            (name,) = op.input("Param")
            (gradient,) = op.input("Grad")
        else:
            check_is_plumbing(op, trainers)
            continue
        parameter = program.global_block().var(name)
        if parameter.dtype != fluid.core.VarDesc.VarType.FP32:
            raise ValueError(f"{name} is not float32, which is all that rowferry's server holds")
        is_rows = op.block._var_recursive(gradient).type == ROWS
        variable = {
            "name": name,
            "shape": parameter.shape,
            "gradient": "rows" if is_rows else "dense",
        }
        if mode != "geo":
            variable["optimizer"] = optimizer_of(op, scope)
        if parameter.type == ROWS:
            # Paddle gives a server its share of the rows, but the ids of the whole table.
            variable["shape"] = [parameter.shape[0] * len(program._endpoints), *parameter.shape[1:]]
            variable.update(default_prefetch_table=True, init=initializer_of(name, startup))
            if saved:
                number = program._endpoints.index(serve.attr("endpoint"))
                variable["file"] = f"__lookup_table__/{name}_{number}"
        else:
            save(name, name)
        whole, is_split, _ = name.partition(".block")
        if saved and is_split:
            variable["first_row"] = first_row(name, program)
        for slot in STATES.keys() & set(op.input_names):
            save(op.input(slot)[0], f"{whole}_{STATES[slot]}_0")
        variables.append(variable)

    values = Path(saved).resolve() if saved else Path("values")
    Path(folder, "" if saved else values).mkdir(parents=True, exist_ok=True)
    if not saved:
        executor.run(saving, scope=scope)
    config = {
        "version": 1,
        "mode": mode,
        "trainers": trainers,
        "initial_values": str(values),
        "variables": variables,
    }
    Path(folder, "config.json").write_text(json.dumps(config, indent=2))


def first_row(name: str, program: Any) -> int:
    places = program._parameters_on_pservers.distributed_vars
    block = next(place for place in places if place.slice.name == name)
    return int(block.offset // np.prod(block.slice.shape[1:]))


def check_is_plumbing(op: Any, trainers: int) -> None:
    """Merging gradients, looking rows up and saving are all that a server may do besides."""
    is_mean = (
        op.type == "scale"
        and op.input("X") == op.output("Out")
        and np.isclose(op.attr("scale") * trainers, 1)
    )
    is_merge = op.type == "sum" and all(".trainer_" in name for name in op.input("X"))
    if not (is_mean or is_merge or op.type in ("lookup_sparse_table", "save")):
        raise ValueError(
            f"rowferry's server cannot run `{op.type}` on {op.input_arg_names}; it has "
            f"{', '.join(SETTINGS)} at a constant rate, with no regularizer or clipping"
        )


def optimizer_of(op: Any, scope: Any) -> dict[str, Any]:
    for option in ["use_nesterov", "lazy_mode"]:
        if op.has_attr(option) and op.attr(option):
            raise ValueError(f"rowferry's server has no {option}; turn it off")
    rate = np.array(scope.find_var(op.input("LearningRate")[0]).get_tensor()).item()
    return {"type": op.type, "lr": rate, **{name: op.attr(name) for name in SETTINGS[op.type]}}


def initializer_of(name: str, startup: Any) -> Any:
    op = next(op for op in startup.global_block().ops if name in op.output_arg_names)
    if op.type == "fill_constant":
        return op.attr("value")
    if op.type == "uniform_random":
        return {"uniform": [op.attr("min"), op.attr("max")]}
    if op.type == "gaussian_random":
        return {"normal": [op.attr("mean"), op.attr("std")]}
    raise ValueError(
        f"{name} starts from `{op.type}`; use a constant, uniform or normal initializer"
    )
