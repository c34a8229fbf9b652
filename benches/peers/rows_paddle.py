"""A PaddlePaddle 1.8.5 trainer that prefetches and updates 16,384 rows a step, or its server.

Usage, with Python 3.7: rows_paddle.py pserver HOST:PORT, or trainer HOST:PORT SERVER_PID
"""

import json
import sys
import time

import numpy as np
from paddle import fluid

HEIGHT = 1_000_000
WIDTH = 16
ROWS = 16_384
WARM_UP = 10
STEPS = 300


def server_seconds(process: str) -> float:
    with open(f"/proc/{process}/stat") as file:
        return sum(map(int, file.read().rsplit(")")[-1].split()[11:13])) / 100


def main(role: str, address: str, server: str = "") -> None:
    weights = fluid.ParamAttr("emb", fluid.initializer.Constant(0.25))
    ids = fluid.data("ids", [None, 1], "int64")
    rows = fluid.layers.embedding(ids, [HEIGHT, WIDTH], is_sparse=True, param_attr=weights)
    fluid.optimizer.SGD(0.125).minimize(fluid.layers.reduce_sum(rows))
    config = fluid.DistributeTranspilerConfig()
    config.sync_mode = config.runtime_split_send_recv = False
    transpiler = fluid.DistributeTranspiler(config)
    executor = fluid.Executor(fluid.CPUPlace())
    transpiler.transpile(0, pservers=address, trainers=1, sync_mode=False)
    if role == "pserver":
        for program in reversed(transpiler.get_pserver_programs(address)):
            executor.run(program)
        return

    program = transpiler.get_trainer_program()
    executor.run(fluid.default_startup_program())
    order = np.random.RandomState(0).permutation(HEIGHT)[:, None]
    seconds = []
    for step in range(WARM_UP + STEPS):
        if step == WARM_UP:
            before = server_seconds(server)
        feed = {"ids": order[step * ROWS % (HEIGHT - ROWS) :][:ROWS]}
        start = time.perf_counter()
        executor.run(program, feed, use_program_cache=True)
        seconds.append(time.perf_counter() - start)
    spent = server_seconds(server) - before
    assert executor.run(program, feed, [rows])[0].max() <= 0.125, "no gradient was applied"
    executor.close()
    print(
        json.dumps(
            {"step_ms": 1e3 * np.median(seconds[WARM_UP:]), "server_ms": 1e3 * spent / STEPS}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
