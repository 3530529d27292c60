//! Keeps the library mapped after libfabric unloads it, since its thread never ends.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
