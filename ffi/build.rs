//! Keeps the plugin mapped once it is loaded.
//!
//! NCCL unloads the library when its last communicator ends, and before ABI v11 says nothing of it,
//! so our upkeep thread may still be running.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
