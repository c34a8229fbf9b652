"""Paddle's own server for the job of examples/paddle."""

import sys

from paddle import fluid
from paddle.fluid import layers


def zeros(name):
    return fluid.ParamAttr(name, fluid.initializer.Constant(0))


ids = fluid.data("ids", [None, 1], "int64")
rows = layers.embedding(ids, [16, 1], is_sparse=True, param_attr=zeros("items"))
slope = layers.create_parameter([1], "float32", attr=zeros("slope"))
fluid.optimizer.SGD(0.5).minimize(layers.mean(rows) + slope)
transpiler = fluid.DistributeTranspiler()
transpiler.transpile(0, pservers=sys.argv[1], trainers=2)
for program in reversed(transpiler.get_pserver_programs(sys.argv[1])):
    fluid.Executor(fluid.CPUPlace()).run(program)
