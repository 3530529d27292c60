//! `multirail-fabric` imports one way.

use std::path::Path;

use multirail_layers::Imports;

/// From the lowest up.
const LAYERS: &[&[&str]] = &[
    &["error", "sync"],
    &["ofi"],
    &["provider"],
    &["nic"],
    &["mr"],
    &["av"],
    &["rail"],
    &["domain"],
];

fn imports() -> Imports {
    Imports::of(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fabric/src"))
}

#[test]
fn no_module_imports_a_higher_layer() {
    assert_eq!(imports().upward(LAYERS), [""; 0]);
}

#[test]
fn no_files_import_each_other() {
    assert_eq!(imports().cycles(), [""; 0]);
}
