//! The files of `runtime` and of `ffi` import one way.

use std::path::Path;

use multirail_layers::Imports;

#[test]
fn no_files_import_each_other() {
    for folder in ["../../runtime/src", "../../ffi/src"] {
        let imports = Imports::of(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder));
        assert_eq!(imports.cycles(), [""; 0], "{folder}");
    }
}
