"""Does to a server what an operator's tools would, with the standard Python clients.

operate.py ADDRESS TOKEN: checks health and reflection, then asks the server to stop.
"""

import sys

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

SERVICE = "rowferry.v1.ParameterServer"

address, token = sys.argv[1:]
with grpc.insecure_channel(address) as channel:
    for service in ["", SERVICE]:
        request = health_pb2.HealthCheckRequest(service=service)
        reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=10)
        assert reply.status == health_pb2.HealthCheckResponse.SERVING

    database = ProtoReflectionDescriptorDatabase(channel)
    assert SERVICE in database.get_services()
    assert "Prefetch" in DescriptorPool(database).FindServiceByName(SERVICE).methods_by_name

    terminate = channel.unary_unary(f"/{SERVICE}/Terminate")
    terminate(b"", metadata=[("authorization", f"Bearer {token}")], timeout=10)
