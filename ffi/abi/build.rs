//! Compiles the client's logger: stable Rust cannot define a C-variadic function.

fn main() {
    println!("cargo::rerun-if-changed=src/client/logger.c");
    #[cfg(feature = "client")]
    cc::Build::new()
        .file("src/client/logger.c")
        .compile("multirail_logger");
}
