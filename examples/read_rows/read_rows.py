"""Reads rows from running servers with plain grpcio, and prints them as JSON.

pip install grpcio grpcio-tools numpy
python examples/read_rows/read_rows.py --connect 127.0.0.1:7164 --token-file token items 7 8
"""

import argparse
import json
import struct
import sys
from pathlib import Path

import grpc
import numpy as np

# grpcio compiles the protocol on import, from any folder on the path.
sys.path.append(str(Path(__file__).resolve().parents[2] / "proto"))
messages, services = grpc.protos_and_services("rowferry.proto")

INT64 = 3
VALUES_FIELD = 8
RECORD_HEADER = struct.Struct("<IQ")


def shard_of(row_id: int, shards: int) -> int:
    """docs/protocol.md gives the rule."""
    bits = row_id >> 10
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    partition = (((bits ^ bits >> 31) >> 54) + row_id * 633) % 1024
    return partition * shards // 1024


def read_rows(address: str, token: str, table: str, ids: list[int]) -> list[list[float]]:
    payload = np.array(ids, "<u8").tobytes()
    lookup = messages.Lookup(
        ids={
            "meta": {"varname": table, "data_type": INT64, "dims": [len(ids)]},
            "attachment": RECORD_HEADER.pack(VALUES_FIELD, len(payload)) + payload,
        }
    )
    with grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:
        reply = services.ParameterServerStub(channel).Prefetch(
            messages.PrefetchRequest(lookups=[lookup]),
            metadata=[("authorization", f"Bearer {token}")],
            timeout=30,
        )
    values = np.frombuffer(reply.rows[0].attachment, "<f4", offset=RECORD_HEADER.size)
    return [row.tolist() for row in values.reshape(reply.rows[0].meta.dims)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Reads rows from running rowferry servers.")
    parser.add_argument("--connect", required=True, help="all servers, in the job's order")
    parser.add_argument("--token-file", type=Path)
    parser.add_argument("table")
    parser.add_argument("ids", type=int, nargs="+")
    arguments = parser.parse_args()
    token = arguments.token_file.read_text("utf-8-sig").strip() if arguments.token_file else ""
    addresses = arguments.connect.split(",")
    rows = dict[int, list[float]]()
    for shard, address in enumerate(addresses):
        ids = [i for i in arguments.ids if shard_of(i % 2**64, len(addresses)) == shard]
        found = read_rows(address, token, arguments.table, [i % 2**64 for i in ids])
        rows.update(zip(ids, found, strict=True))
    print(json.dumps([rows[i] for i in arguments.ids]))


if __name__ == "__main__":
    main()
