//! How the plugin is linked.

fn main() {
    // NCCL unloads the library when its last communicator ends, and before ABI v11 says nothing of
    // it, so our upkeep thread may still be running.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // Every net plugin's tables have the same symbols, and our constructor must write only to ours.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
    println!("cargo::rerun-if-changed=build.rs");
}
