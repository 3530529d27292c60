//! Lets the helper find libfabric and hwloc where the build did, also after `cargo install`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let link_with = |flag: &str| println!("cargo::rustc-link-arg-bin=multirail-helper={flag}");
    // This makes it a RUNPATH, which LD_LIBRARY_PATH overrides.
    link_with("-Wl,--enable-new-dtags");
    for name in ["libfabric", "hwloc"] {
        let library = pkg_config::Config::new().cargo_metadata(false).probe(name);
        for folder in library.unwrap_or_else(|error| panic!("{error}")).link_paths {
            let folder = folder.to_string_lossy();
            if !folder.starts_with("/usr/lib") && !folder.starts_with("/lib") {
                ["-Xlinker", "-rpath", "-Xlinker", &folder]
                    .into_iter()
                    .for_each(link_with);
            }
        }
    }
}
