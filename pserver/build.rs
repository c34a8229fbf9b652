//! Generates the gRPC code with `protox`, so that no `protoc` is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../proto");
    let descriptors = protox::compile(["rowferry.proto"], ["../proto"])?;
    tonic_prost_build::configure()
        .bytes(".")
        .extern_path(".sendrecv", "::rowferry_serialization::sendrecv")
        .extern_path(".rowferry.v1.Variable", "::rowferry_serialization::Envelope")
        .compile_fds(descriptors)?;
    Ok(())
}
