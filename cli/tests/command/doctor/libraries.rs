//! A plugin, an NCCL or a libfabric that is missing or wrong.

use std::fs;
use std::process::Command;

use multirail_mock_plugin::library_path;
use object::Object;

use super::{Diagnosis, NCCL, add_nccl, healthy};
use crate::machine::{Machine, PLUGIN};
use crate::process::skip;

const LIBFABRIC: &str = "lib/multirail/libfabric.so.1";
const DEFAULT_PLUGIN: &str = "lib/multirail/libnccl-net.so";

/// Replaces the plugin with one that runs `loading` and `starting`, and has `devices` devices.
fn replace_plugin(machine: &Machine, [loading, starting]: [&str; 2], devices: u8, flags: &[&str]) {
    let source = format!(
        r#"#include <stdio.h>
        #include <stdlib.h>
        #include <unistd.h>
        __attribute__((constructor)) static void load(void) {{ {loading}; }}
        static int init(void (*log)(int, long, char *, int, char *)) {{ {starting}; return 0; }}
        static int count(int *out) {{ *out = {devices}; return 0; }}
        void *ncclNetPlugin_v6[17] = {{"Libfabric", init, count}};"#
    );
    machine.compile(DEFAULT_PLUGIN, &source, flags);
}

/// Hides the real libfabric behind one of that release, whose every call gives nothing.
fn replace_libfabric(machine: &Machine, (major, minor): (u32, u32), flags: &[&str]) {
    let helper = fs::read(machine.path("bin/multirail-helper")).unwrap();
    let imports = object::File::parse(&*helper).unwrap().imports().unwrap();
    let names = imports
        .iter()
        .map(|import| str::from_utf8(import.name()).unwrap());
    let functions = names
        .filter(|name| name.starts_with("fi_"))
        .map(|name| match name {
            "fi_version" => format!("int fi_version() {{ return {major} << 16 | {minor}; }}\n"),
            name => format!("long {name}() {{ return 0; }}\n"),
        });
    // To stand in for a library whose symbols have versions, it must use some such symbol.
    let source = functions.collect::<String>() + "int getpid(); int use() { return getpid(); }";
    machine.compile(
        LIBFABRIC,
        &source,
        &[flags, &["-Wl,-soname,libfabric.so.1"]].concat(),
    );
}

#[test]
fn the_plugin_is_sought_as_nccl_seeks_it() {
    let mut machine = healthy();
    let path = machine.path(PLUGIN).display().to_string();
    for (value, file) in [
        ("multirail", "multirail/libnccl-net-multirail.so is"),
        ("libnccl-net.so", "multirail/libnccl-net.so is"),
        (&format!("absent,,{path},multirail"), &format!("{path} is")),
    ] {
        Diagnosis::of(machine.set("NCCL_NET_PLUGIN", value))
            .complaints(0)
            .has("plugin ok", file);
    }
}

#[test]
fn a_plugin_that_is_not_found_fails_with_a_fix_that_works() {
    let mut machine = healthy();
    for (value, words) in [
        ("None", "turns plugins off"),
        ("", "turns plugins off"),
        (
            "multirail\r",
            r"finds no multirail\r or libnccl-net-multirail\r.so",
        ),
        ("/no/such.so", "finds no /no/such.so export"),
    ] {
        Diagnosis::of(machine.set("NCCL_NET_PLUGIN", value))
            .complaints(1)
            .has("plugin failed", words);
    }
    let diagnosis = Diagnosis::of(machine.unset("LD_LIBRARY_PATH"));
    let script = format!(
        "{}; bin/multirail doctor --json",
        diagnosis.0[0]["fix"].as_str().unwrap()
    );
    Diagnosis::by(machine.command("/bin/sh").args(["-c", &script]))
        .has("plugin ok", "is multirail");

    Diagnosis::of(Machine::bare().set("NCCL_NET_PLUGIN", "absent"))
        .has("plugin failed", "came without the plugin");
}

#[test]
fn a_file_that_is_no_plugin_fails_unless_a_later_one_serves() {
    let mut machine = healthy();
    machine.write(DEFAULT_PLUGIN, "text");
    Diagnosis::of(&machine).complaints(1).has(
        "plugin failed",
        "libnccl-net.so is cut short, or is no library",
    );
    machine.compile(DEFAULT_PLUGIN, "void *ncclNetPlugin_v5[17];", &[]);
    Diagnosis::of(&machine)
        .complaints(1)
        .has("plugin failed", "is not an NCCL net plugin");
    Diagnosis::of(machine.set("NCCL_NET_PLUGIN", "libnccl-net.so,multirail"))
        .has("plugin warning", "is not an NCCL net plugin")
        .has("plugin ok", "is multirail");
}

#[test]
fn a_plugin_that_lacks_a_library_is_not_taken_for_absent() {
    let machine = healthy();
    machine.compile("libgone.so", "", &[]);
    replace_plugin(
        &machine,
        ["", ""],
        1,
        &["-Wl,--no-as-needed", "-L.", "-lgone"],
    );
    Diagnosis::of(&machine)
        .complaints(1)
        .has("plugin failed", "does not load: libgone.so: cannot open")
        .has("plugin failed", "install libgone.so, or");
}

#[test]
fn a_plugin_that_crashes_or_does_not_start_leaves_the_other_checks_to_run() {
    let machine = healthy();
    for (code, devices, words) in [
        (
            ["fputs(\"last words\", stderr); abort()", ""],
            1,
            "loading libnccl-net.so died with signal: 6",
        ),
        (
            ["", "fputs(\"last words\", stderr); exit(3)"],
            1,
            "starting it died with exit status: 3 (last words)",
        ),
        (
            ["", "log(2, 0, \"\", 0, \"no luck\"); return 2"],
            1,
            "does not start: init returned ncclSystemError: no luck",
        ),
        (
            ["printf(\"noise\"); fflush(0)", ""],
            0,
            "does not start: it has no devices",
        ),
        (["", "atexit(abort)"], 1, "stopping it died with signal: 6"),
    ] {
        replace_plugin(&machine, code, devices, &[]);
        Diagnosis::of(&machine)
            .complaints(1)
            .has("plugin failed", words)
            .has("rails ok", "4 NICs");
    }
}

#[test]
fn a_plugin_that_hangs_is_given_up_on_and_killed() {
    let machine = healthy();
    let hang = r#"FILE *file = fopen("pid", "w"); fprintf(file, "%d", getpid()); fclose(file); for (;;) pause()"#;
    for (code, words) in [
        ([hang, ""], "loading libnccl-net.so hung for 3s"),
        (["", hang], "starting it hung for 3s"),
    ] {
        replace_plugin(&machine, code, 1, &[]);
        Diagnosis::by(&mut machine.multirail("doctor --json --timeout 3s"))
            .has("plugin failed", words);
        let process = format!("/proc/{}", fs::read_to_string(machine.path("pid")).unwrap());
        assert!(!fs::exists(process).unwrap());
    }
}

#[test]
fn another_plugin_or_another_release_is_warned_of() {
    let mut machine = healthy();
    replace_plugin(
        &machine,
        [
            "",
            r#"log(3, 0, "", 0, "NET/OFI Initializing multirail 0.0.1, a")"#,
        ],
        1,
        &[],
    );
    Diagnosis::of(&machine)
        .complaints(1)
        .has("plugin warning", "is multirail 0.0.1, but");
    Diagnosis::of(
        machine
            .set("NCCL_NET_PLUGIN", library_path())
            .set("NCCL_NET", "Mock"),
    )
    .complaints(1)
    .has("plugin warning", "is not multirail");
}

#[test]
fn an_nccl_that_shares_no_abi_with_the_plugin_fails() {
    let machine = healthy();
    for (abis, words) in [
        (4..=5, "v4 to v5, but the plugin has v6 to v12 upgrade NCCL"),
        (13..=13, "upgrade the plugin"),
    ] {
        add_nccl(&machine, NCCL, "2.12.12", abis);
        Diagnosis::of(&machine)
            .complaints(1)
            .has("nccl failed", words);
    }
}

#[test]
fn the_nccl_of_pytorch_is_checked_beside_the_systems() {
    let python = Command::new("python3")
        .args(["-c", "import sys; print(sys.executable)"])
        .output();
    let Ok(python) = python else {
        return skip("finding PyTorch's NCCL: there is no python3");
    };
    let mut machine = healthy();
    std::os::unix::fs::symlink(
        str::from_utf8(&python.stdout).unwrap().trim(),
        machine.place("bin/python3"),
    )
    .unwrap();
    add_nccl(
        &machine,
        "packages/nvidia/nccl/lib/libnccl.so.2",
        "2.12.12",
        [5],
    );
    let packages = machine.path("packages");
    Diagnosis::of(machine.set("PYTHONPATH", packages))
        .has("nccl failed", "PyTorch's NCCL 2.12.12 at")
        .has("nccl ok", "NCCL 2.27.5 at");
}

#[test]
fn an_nccl_that_cannot_be_found_or_read_is_told_of() {
    let machine = healthy();
    machine.write("text", "NCCL version 2.27.5, ncclNetPlugin_v10");
    machine.compile("other.so", "", &[]);
    for (file, words) in [
        ("absent", "No such file"),
        ("lib", "not a file"),
        ("text", "not a library"),
        ("other.so", "loads no net plugins"),
    ] {
        Diagnosis::by(machine.multirail("doctor --json --nccl").arg(file))
            .has("nccl failed", words);
    }
    // The fake also hides any copy that this host has.
    machine.compile(NCCL, "", &[]);
    Diagnosis::of(&machine).has("nccl warning", "ABI was not checked");
}

#[test]
fn an_nccl_that_would_reload_another_plugin_is_warned_of() {
    let mut machine = healthy();
    add_nccl(&machine, NCCL, "2.28.9", 6..=11);
    Diagnosis::of(machine.set("NCCL_NET_PLUGIN", "multirail")).complaints(0);
    replace_plugin(&machine, ["", ""], 1, &[]);
    Diagnosis::of(&machine)
        .complaints(1)
        .has("nccl warning", "forgets NCCL_NET_PLUGIN");
    Diagnosis::of(machine.set("NCCL_NET_PLUGIN_REF_COUNT", "1")).complaints(0);
}

#[test]
fn the_readmes_recipe_keeps_the_plugin_in_every_release() {
    let lines = include_str!("../../../../README.md").lines();
    let recipe = lines.filter_map(|line| line.strip_prefix("export ")?.split(' ').next());
    let mut machine = healthy();
    let plugin = machine.path(PLUGIN).display().to_string();
    for (name, value) in recipe.filter_map(|line| line.split_once('=')) {
        let built = "$PWD/target/release/libnccl_net_multirail.so";
        machine.set(name, value.replace(built, &plugin));
    }
    // As on an image that has aws-ofi-nccl.
    replace_plugin(&machine, ["", ""], 1, &[]);
    for (release, abi) in [
        ("2.21.5", 8),
        ("2.28.3", 11),
        ("2.29.7", 11),
        ("2.30.7", 12),
    ] {
        add_nccl(&machine, NCCL, release, 6..=abi);
        Diagnosis::of(&machine).complaints(0);
    }
}

#[test]
fn a_missing_libfabric_is_named() {
    let mut machine = healthy();
    // Unlike ours, this plugin has no folder of its own to look in.
    replace_libfabric(&machine, (2, 6), &[]);
    replace_plugin(&machine, ["", ""], 1, &["-Wl,--no-as-needed", LIBFABRIC]);
    machine.remove(LIBFABRIC);
    let folder = machine.path("lib/multirail");
    let mut loader = Command::new("ldd");
    let needs = loader
        .env_remove("LD_LIBRARY_PATH")
        .arg(machine.path(DEFAULT_PLUGIN))
        .output()
        .unwrap();
    if !String::from_utf8_lossy(&needs.stdout).contains("libfabric.so.1 => not found") {
        return skip("a missing libfabric: this host has one for every program");
    }
    Diagnosis::of(machine.set("LD_LIBRARY_PATH", folder))
        .has("libfabric failed", "finds no libfabric.so.1");
}

#[test]
fn a_broken_libfabric_is_named_with_or_without_a_plugin() {
    let mut machine = healthy();
    machine.write(LIBFABRIC, "text");
    Diagnosis::of(&machine)
        .has("plugin failed", "does not load")
        .has("libfabric failed", "is broken")
        .has("device-files ok", "4");
    Diagnosis::of(machine.set("NCCL_NET_PLUGIN", "none")).has("libfabric failed", "is broken");
}

#[test]
fn an_old_libfabric_is_named() {
    let machine = healthy();
    replace_libfabric(&machine, (1, 21), &[]);
    Diagnosis::of(&machine).has(
        "libfabric failed",
        "multirail/libfabric.so.1 is libfabric 1.21, which is too old",
    );
    machine.write("versions", "FABRIC_1.0 { global: *; };");
    replace_libfabric(&machine, (1, 17), &["-Wl,--version-script=versions"]);
    Diagnosis::of(&machine).has(
        "libfabric failed",
        "older than the one that the plugin was built with",
    );
}

#[test]
fn a_libfabric_without_efa_is_named_though_only_the_plugin_would_find_it() {
    let mut machine = healthy();
    replace_libfabric(&machine, (2, 6), &[]);
    fs::rename(machine.path(LIBFABRIC), machine.place("own/libfabric.so.1")).unwrap();
    let search_path = format!("-Wl,-rpath,{}", machine.path("own").display());
    replace_plugin(
        &machine,
        ["", ""],
        1,
        &["-Wl,--no-as-needed", "own/libfabric.so.1", &search_path],
    );
    let folder = machine.path("lib/multirail");
    Diagnosis::of(machine.set("LD_LIBRARY_PATH", folder).unset("FI_PROVIDER"))
        .has(
            "libfabric failed",
            "is libfabric 2.6, and offers no provider",
        )
        .has(
            "efa failed",
            "own/libfabric.so.1 was built without the efa provider",
        );
}

#[test]
fn a_libfabric_that_hides_the_efa_installers_is_warned_of() {
    let machine = healthy();
    machine.write("opt/amazon/efa/lib64/libfabric.so.1", "");
    Diagnosis::of(&machine)
        .complaints(1)
        .has("libfabric warning", "opt/amazon/efa/lib64 first");
}

#[test]
fn a_missing_helper_fails() {
    let machine = healthy();
    machine.remove("bin/multirail-helper");
    Diagnosis::of(&machine)
        .complaints(1)
        .has("rails failed", "cannot run")
        .has("variables skipped", "were not read");
}

#[test]
fn a_library_that_is_cut_short_is_blamed_and_the_plugin_is_not() {
    for name in ["libfabric.so.1", "libhwloc.so.15"] {
        let machine = healthy();
        let source = "char pages[1 << 16] = {1};";
        let library = machine.compile(&format!("lib/multirail/{name}"), source, &[]);
        let file = fs::File::options().write(true).open(&library).unwrap();
        file.set_len(5000).unwrap();
        let fix = format!("install {} again", library.display());
        let diagnosis = Diagnosis::of(&machine);
        diagnosis
            .has("plugin failed", &fix)
            .has("rails failed", &fix)
            .advises_none_of(&["the plugin again", "multirail again"]);
        if name.contains("fabric") {
            diagnosis.has("libfabric failed", &fix);
        }
    }
}

#[test]
fn a_variable_that_libfabric_aborts_over_is_the_fix() {
    let mut machine = healthy();
    let starting = r#"fputs("FI_ODD=1 was set by user", stderr); abort()"#;
    replace_plugin(&machine, ["", starting], 1, &[]);
    Diagnosis::of(machine.set("FI_ODD", "1")).has("plugin failed", "unset FI_ODD");
}

#[test]
fn rccl_is_known_by_its_own_words() {
    let machine = healthy();
    let source = r#"const char *texts[] = {"RCCL version : 2.21.5", "ncclNetPlugin_v8"};"#;
    machine.compile("lib/multirail/librccl.so.1", source, &[]);
    Diagnosis::of(&machine)
        .has(
            "nccl ok",
            "librccl.so.1 would call the plugin through ABI v8",
        )
        .has("nccl ok", "NCCL 2.21.5 at");
}
