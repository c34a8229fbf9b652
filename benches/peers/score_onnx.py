"""Scores batches with onnxruntime in this process, on one thread and from ready-made inputs.

With `--row-numbers`, the graph's search for ids and its untrained rows are cut out, and one Gather
is left. That is the least work that a graph of this model can do.
"""

import argparse
import itertools
import json
import runpy
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime


def gather_only(model: onnx.ModelProto) -> onnx.ModelProto:
    nodes = list(model.graph.node)
    last = [node.op_type for node in nodes].index("Concat") + 1
    gather = onnx.helper.make_node("Gather", ["table.rows", "ids"], nodes[last].output)
    model.graph.ClearField("node")
    model.graph.node.extend([gather, *nodes[last + 1 :]])
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("requests", type=Path, help="a body of `rowferry score` on each line")
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--row-numbers", action="store_true")
    arguments = parser.parse_args()

    config = json.loads((arguments.export / "config.json").read_bytes())
    inputs = runpy.run_path(str(arguments.export / "ids.py"))["inputs"]
    bodies = map(json.loads, arguments.requests.read_text().splitlines())
    feeds = [inputs(body["rows"], config) for body in bodies]
    model = onnx.load(arguments.export / "model.onnx")
    if arguments.row_numbers:
        [ids] = (one for one in model.graph.initializer if one.name == "table.ids")
        stored = onnx.numpy_helper.to_array(ids).view(np.uint64)[:-1]
        feeds = [{"ids": np.searchsorted(stored, feed["ids"].view(np.uint64))} for feed in feeds]
        model = gather_only(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for feed in feeds:
        session.run(None, feed)

    rows = 0
    times = [time.perf_counter()]
    for feed in itertools.cycle(feeds):
        rows += len(session.run(None, feed)[0])
        times.append(time.perf_counter())
        if times[-1] - times[0] > arguments.seconds:
            break
    p50, p99 = np.percentile(np.diff(times), [50, 99]) * 1e3
    print(json.dumps({"rows_per_s": rows / (times[-1] - times[0]), "p50_ms": p50, "p99_ms": p99}))


if __name__ == "__main__":
    main()
