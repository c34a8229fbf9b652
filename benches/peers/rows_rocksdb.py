"""The reads and writes of `rowferry bench rows`, on RocksDB with direct I/O and a memory cap.

It does none of the arithmetic, and crosses no socket.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import rocksdict

IDS_PER_STEP = 4096 * 26
ZIPF_EXPONENT = 1.05
SCATTER = 2_654_435_761


def keys_of(ids: np.ndarray) -> list[Any]:
    keys: list[Any] = ids.astype(">u8").view("V8").tolist()
    return keys


def options_for(memory: int) -> rocksdict.Options:
    blocks = rocksdict.BlockBasedOptions()
    blocks.set_block_cache(rocksdict.Cache(memory * 6 // 10))
    blocks.set_bloom_filter(10, False)
    blocks.set_block_size(4096)
    options = rocksdict.Options(raw_mode=True)
    options.set_block_based_table_factory(blocks)
    options.set_write_buffer_size(memory * 2 // 10)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_use_direct_reads(True)
    options.set_use_direct_io_for_flush_and_compaction(True)
    return options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["--dim", "--rows", "--max-memory", "--warm-up", "--steps"]:
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--spill-dir", type=Path, required=True)
    arguments = parser.parse_args()
    random = np.random.default_rng(0)
    record = random.bytes(2 * 4 * arguments.dim)
    shares = np.cumsum(np.arange(1, arguments.rows + 1) ** -ZIPF_EXPONENT)
    options = options_for(arguments.max_memory)
    unlogged = rocksdict.WriteOptions()
    unlogged.disable_wal = True  # type: ignore[method-assign, assignment]
    reading = rocksdict.ReadOptions()
    reading.set_async_io(True)

    with tempfile.TemporaryDirectory(dir=arguments.spill_dir) as folder:
        # One sorted file is the best state that it can start from.
        writer = rocksdict.SstFileWriter(options)
        writer.open(f"{folder}/rows.sst")
        for key in keys_of(np.arange(arguments.rows)):
            writer[key] = record
        writer.finish()
        store = rocksdict.Rdict(f"{folder}/store", options)
        store.ingest_external_file([f"{folder}/rows.sst"])
        store.set_read_options(reading)
        times = []
        for _ in range(arguments.warm_up + arguments.steps):
            ranks = np.searchsorted(shares, random.random(IDS_PER_STEP) * shares[-1]) + 1
            keys = keys_of(np.unique(ranks * SCATTER % arguments.rows))
            start = time.perf_counter()
            batch = rocksdict.WriteBatch(raw_mode=True)
            for key, value in zip(keys, store[keys] or [], strict=True):
                batch.put(key, value)
            store.write(batch, unlogged)
            times.append(time.perf_counter() - start)
        store.close()
    print(json.dumps({"step_ms": 1e3 * median(times[arguments.warm_up :])}))


if __name__ == "__main__":
    main()
