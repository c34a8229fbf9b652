"""Prints the methods, fields and numbers of `rowferry.proto` and of what it imports."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
)
from grpc_tools import protoc

PROTO = Path(__file__).parents[2] / "proto"


def of_enum(scope: str, enum: EnumDescriptorProto) -> Iterator[str]:
    return (f"{scope}.{enum.name} {value.number:2} {value.name}" for value in enum.value)


def of_message(scope: str, message: DescriptorProto) -> Iterator[str]:
    yield (name := f"{scope}.{message.name}")
    for field in message.field:
        kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)[5:].lower()
        if field.label == field.LABEL_REPEATED:
            kind = f"repeated {kind}"
        elif field.proto3_optional:
            kind = f"optional {kind}"
        elif field.HasField("oneof_index"):
            kind = f"{kind} in {message.oneof_decl[field.oneof_index].name}"
        yield f"{name} {field.number:2} {field.name}: {kind}"
    yield from (line for inner in message.nested_type for line in of_message(name, inner))
    yield from (line for enum in message.enum_type for line in of_enum(name, enum))


def of_file(file: FileDescriptorProto) -> Iterator[str]:
    for service in file.service:
        for method in service.method:
            request = "stream " * method.client_streaming + method.input_type
            reply = "stream " * method.server_streaming + method.output_type
            yield f"{file.package}.{service.name}/{method.name}({request}) -> {reply}"
    yield from (line for message in file.message_type for line in of_message(file.package, message))
    yield from (line for enum in file.enum_type for line in of_enum(file.package, enum))


with tempfile.NamedTemporaryFile() as out:
    flags = [f"-I{PROTO}", "--include_imports", f"--descriptor_set_out={out.name}"]
    assert protoc.main(["protoc", *flags, "rowferry.proto"]) == 0
    files = FileDescriptorSet.FromString(Path(out.name).read_bytes()).file
print(*sorted(line for file in files for line in of_file(file)), sep="\n")
