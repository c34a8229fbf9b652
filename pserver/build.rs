//! Generates the messages with `protox`, so that no `protoc` is needed.

use std::path::Path;

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../proto");
    let descriptors = protox::compile(["rowferry.proto"], ["../proto"])?;
    let for_reflection = Path::new(&std::env::var("OUT_DIR")?).join("descriptors.bin");
    std::fs::write(for_reflection, descriptors.encode_to_vec())?;
    let mut config = prost_build::Config::new();
    // Manifests, snapshots and routes hold these as JSON.
    for message in ["Table", "Initializer", "Position", "RowFile", "Layer", "Standing", "Caller"] {
        let derive = "#[derive(serde::Serialize, serde::Deserialize)]";
        config.type_attribute(format!(".rowferry.v1.{message}"), derive);
        config.message_attribute(format!(".rowferry.v1.{message}"), "#[serde(default)]");
    }
    // Checkpoints know nothing of spilling.
    for field in ["spill_dir", "cap_name"] {
        let unless_empty = r#"#[serde(skip_serializing_if = "String::is_empty")]"#;
        config.field_attribute(format!(".rowferry.v1.Table.{field}"), unless_empty);
    }
    config
        .bytes(["."])
        .extern_path(".sendrecv", "::rowferry_serialization::sendrecv")
        .extern_path(".rowferry.v1.Variable", "::rowferry_serialization::Envelope")
        .compile_fds(descriptors)?;
    Ok(())
}
