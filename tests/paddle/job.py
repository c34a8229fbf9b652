"""One process of a small job on unmodified PaddlePaddle 1.8.5, for its Python 3.7.

A trainer prints its losses and weights as JSON. `pserver` is Paddle's server, `move` writes that
server's config for rowferry, and `load` prints the table that Paddle reads from a saved model.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np
from paddle import fluid
from paddle.fluid import layers
from paddle.fluid.communicator import Communicator
from paddle.fluid.transpiler import distribute_transpiler
from paddle.fluid.transpiler.geo_sgd_transpiler import GeoSgdTranspiler

sys.path.append(str(Path(__file__).parents[2] / "examples/paddle"))
from move_job import write_config

IDS = 20
WIDTH = 4
HIDDEN = 3
BATCH = 4
SLOTS = 3
STARTS = {"emb": 0.25, "fc1.w": 0.5, "fc1.b": 0.125, "fc2.w": 0.25, "fc2.b": 0.0}
OPTIMIZERS = {
    "sgd": lambda: fluid.optimizer.SGD(0.125),
    "momentum": lambda: fluid.optimizer.Momentum(0.125, 0.5),
    "adagrad": lambda: fluid.optimizer.Adagrad(0.125),
    "adam": lambda: fluid.optimizer.Adam(0.03125),
    "decayed": lambda: fluid.optimizer.SGD(0.125, regularization=fluid.regularizer.L2Decay(0.5)),
}


def build_loss(flags):
    def weights(name):
        drawn = fluid.initializer.Uniform(-0.5, 0.5, seed=7)
        return fluid.ParamAttr(
            name, drawn if flags.random else fluid.initializer.Constant(STARTS[name])
        )

    def layer(inputs, name, size, act=None):
        return layers.fc(
            inputs, size, act=act, param_attr=weights(f"{name}.w"), bias_attr=weights(f"{name}.b")
        )

    x = fluid.data("x", [None, WIDTH])
    gate = fluid.data("gate", [None, HIDDEN])
    y = fluid.data("y", [None, 1])
    rows = layers.embedding(
        fluid.data("ids", [None, 1], "int64"),
        [IDS * flags.stride, WIDTH],
        is_sparse=flags.table != "dense",
        is_distributed=flags.table == "distributed",
        param_attr=weights("emb"),
    )
    pooled = layers.reduce_sum(layers.reshape(rows, [-1, SLOTS, WIDTH]), dim=1)
    score = layer(layer(pooled * x, "fc1", HIDDEN, "tanh") * gate, "fc2", 1)
    loss = layers.mean(layers.square_error_cost(score, y))
    OPTIMIZERS[flags.optimizer]().minimize(loss)
    return loss


def batch(flags, step):
    example = np.arange(BATCH)[:, None] + BATCH * (step % 3) + 5 * flags.id
    ids = (example * example + (7 + example) * np.arange(SLOTS)) % IDS
    quarters = {
        "x": (example + 3 * np.arange(WIDTH)) % 5 - 1,
        "gate": (example + np.arange(HIDDEN)) % 4 + 1,
        "y": ids.sum(1, keepdims=True) % 7,
    }
    floats = {name: (value / 4).astype("float32") for name, value in quarters.items()}
    return {"ids": ids.reshape(-1, 1) * flags.stride, **floats}


def transpile(flags):
    # With the list that 1.8.5 has here, is_distributed=True raises an IndexError.
    if flags.table == "distributed":
        distribute_transpiler.LOOKUP_TABLE_TYPE = "lookup_table"
    config = fluid.DistributeTranspilerConfig()
    config.sync_mode = flags.sync
    config.runtime_split_send_recv = False
    transpiler = (GeoSgdTranspiler if flags.geo else fluid.DistributeTranspiler)(config)
    trainer = flags.id if flags.role == "trainer" else 0
    transpiler.transpile(
        trainer, pservers=flags.endpoints, trainers=flags.trainers, sync_mode=flags.sync
    )
    return transpiler


def values(name):
    return np.array(fluid.global_scope().find_var(name).get_tensor()).ravel().tolist()


def start_geo(flags, transpiler, program):
    from paddle.fluid.incubate.fleet.parameter_server.distribute_transpiler import (
        distributed_strategy,
    )

    runtime = distributed_strategy.GeoStrategy(2).get_trainer_runtime_config()
    settings = {"push_vars": transpiler.vars_info, "trainers": flags.trainers, "push_nums": 2}
    mode = distribute_transpiler.DistributedMode.GEO
    communicator = Communicator(program, mode, settings, runtime.get_communicator_flags())
    communicator.start()
    return communicator


def train(flags, loss, transpiler, executor):
    program = transpiler.get_trainer_program()
    communicator = flags.geo and start_geo(flags, transpiler, program)
    executor.run(fluid.default_startup_program())
    losses = []
    for step in range(flags.steps):
        losses.append(float(executor.run(program, batch(flags, step), [loss])[0]))
        if communicator and step % 2:
            # The exchange runs in the background, and has no call that waits for it.
            time.sleep(0.5)
    names = [name for name in STARTS if name != "emb" or flags.table == "dense" or flags.geo]
    result = {"losses": losses, "params": {name: values(name) for name in names}}
    if flags.folder and flags.id == 0:
        fluid.io.save_persistables(executor, flags.folder, program)
    if communicator:
        communicator.stop()
    executor.close()
    return result


def load(flags, executor):
    if flags.table != "distributed":
        fluid.io.load_params(executor, flags.folder)
        return values("emb")
    program = fluid.Program()
    block = program.global_block()
    rows = fluid.core.VarDesc.VarType.SELECTED_ROWS
    table = block.create_var(name="table", type=rows, persistable=True)
    ids = block.create_var(name="ids", dtype="int64", shape=[IDS, 1])
    found = block.create_var()
    block.append_op(
        type="load",
        outputs={"Out": table},
        attrs={"file_path": f"{flags.folder}/__lookup_table__/emb_0"},
    )
    block.append_op(
        type="lookup_sparse_table", inputs={"W": table, "Ids": ids}, outputs={"Out": found}
    )
    return executor.run(program, {"ids": np.arange(IDS)[:, None]}, [found])[0].ravel().tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["trainer", "pserver", "move", "load"])
    parser.add_argument("--endpoints", default="")
    for name, default in [("id", 0), ("trainers", 2), ("steps", 10), ("stride", 1)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--table", choices=["sparse", "dense", "distributed"], default="sparse")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="sgd")
    parser.add_argument("--async", dest="sync", action="store_false")
    parser.add_argument("--geo", action="store_true")
    parser.add_argument("--random", action="store_true", help="start from random weights")
    parser.add_argument("--folder", help="of the saved model, or for the config")
    parser.add_argument("--saved", help="the model that the config starts from")
    flags = parser.parse_args()

    loss = build_loss(flags)
    executor = fluid.Executor(fluid.CPUPlace())
    if flags.role == "load":
        return print(json.dumps({"table": load(flags, executor)}))
    transpiler = transpile(flags)
    if flags.role == "trainer":
        return print(json.dumps(train(flags, loss, transpiler, executor)))
    program, startup = transpiler.get_pserver_programs(flags.endpoints.split(",")[flags.id])
    if flags.role == "move":
        return write_config(program, startup, flags.folder, flags.saved)
    executor.run(startup)
    executor.run(program)


if __name__ == "__main__":
    main()
