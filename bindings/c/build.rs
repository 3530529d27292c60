//! How the library is linked.

fn main() {
    // Raise the number, here and in `scripts/lib/layout.sh`, when old programs can no longer run with it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmultirail.so.0");
    // The upkeep thread and an exit handler may outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
