//! `multirail-core` imports one way.

use std::path::Path;

use multirail_layers::Imports;

/// From the lowest up.
const LAYERS: &[&[&str]] = &[
    &["sync"],
    &["memory", "time"],
    &["rail"],
    &["platform"],
    &["base"],
    &["freelist", "idpool", "mr_cache", "msgbuff", "scheduler"],
    &["stats", "wire"],
    &["options"],
    &["mr"],
    &["path"],
    &["transport"],
    &["conn"],
    &["protocol::write", "protocol::sendrecv", "protocol::rma"],
    &["protocol"],
    &["engine"],
    &["rdma"],
    &["sim"],
];

fn imports() -> Imports {
    Imports::of(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../core/src"))
}

#[test]
fn no_module_imports_a_higher_layer_or_a_sibling() {
    assert_eq!(imports().upward(LAYERS), [""; 0]);
}

#[test]
fn no_files_import_each_other() {
    assert_eq!(imports().cycles(), [""; 0]);
}
