//! Generates the `sendrecv` messages. protox parses the schema, so the build needs no protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../proto/sendrecv.proto");
    let descriptors = protox::compile(["sendrecv.proto"], ["../proto"])?;
    prost_build::Config::new().bytes(["."]).compile_fds(descriptors)?;
    Ok(())
}
