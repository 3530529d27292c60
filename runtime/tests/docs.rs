//! The tables in the docs are made from those in the code.

use std::path::Path;
use std::{env, fs};

use multirail::config::{IGNORED, Protocol, SETTINGS};
use multirail::ec2::INSTANCE_DEFAULTS;

const UPDATE: &str = "UPDATE_DOCS";

/// Compares what is between the table's two markers in `page`, or on request rewrites it.
fn check(page: &str, table: &str, heading: &[&str], rows: impl Iterator<Item = Vec<String>>) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../docs")
        .join(page);
    let old = fs::read_to_string(&path).unwrap();
    let start = format!(
        "<!-- {table}: `{UPDATE}=1 cargo test -p multirail --test docs` writes this. -->\n"
    );
    let (before, rest) = old.split_once(&start).expect(&start);
    let after = &rest[rest.find("<!-- end -->").unwrap()..];

    let top = [heading.join(" | "), vec!["---"; heading.len()].join(" | ")];
    let lines = top.into_iter().chain(rows.map(|cells| cells.join(" | ")));
    let lines: String = lines.map(|line| format!("| {line} |\n")).collect();
    let new = format!("{before}{start}{lines}{after}");
    match env::var_os(UPDATE) {
        Some(_) => fs::write(path, new).unwrap(),
        None => assert!(new == old, "docs/{page} is stale. {start}"),
    }
}

fn code(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let items = items.into_iter().filter(|item| !item.as_ref().is_empty());
    Vec::from_iter(items.map(|item| format!("`{}`", item.as_ref()))).join(", ")
}

#[test]
fn the_configuration_page_is_current() {
    // The page lists the spellings once, above the table.
    let switch = SETTINGS.iter().find(|it| it.default == "yes");
    let switch = switch.unwrap().allowed();
    assert!(include_str!("../../docs/configuration.md").contains(&switch));

    let settings = SETTINGS.iter().map(|it| {
        vec![
            code([it.name]),
            code([it.default]),
            it.meaning.into(),
            it.allowed().replace(&switch, "yes or no"),
        ]
    });
    let heading = ["Variable", "Default", "Meaning", "Values"];
    check("configuration.md", "Settings", &heading, settings);

    let ignored = (IGNORED.iter()).map(|&(names, reason)| vec![code(names), reason.into()]);
    check(
        "configuration.md",
        "Ignored",
        &["Variables", "Why"],
        ignored,
    );
}

#[test]
fn the_aws_page_is_current() {
    let platforms = INSTANCE_DEFAULTS.iter().map(|it| {
        let ours = [
            (it.duplicate_connections > 0)
                .then(|| format!("OFI_NCCL_NIC_DUP_CONNS={}", it.duplicate_connections)),
            (it.skips_nics_without_gpu)
                .then(|| "OFI_NCCL_SKIP_NICS_WITHOUT_ACCEL_AT_SAME_PCI_LEVEL=yes".into()),
        ];
        let nccls = it
            .nccl_defaults()
            .map(|(name, value)| format!("{name}={value}"));
        vec![
            code(it.instance_types),
            it.protocol.map_or("The NIC's best", Protocol::name).into(),
            it.latency_us.to_string(),
            if it.requires_gpudirect { "Yes" } else { "No" }.into(),
            code(nccls.chain(ours.into_iter().flatten())),
        ]
    });
    let heading = [
        "Instance types",
        "Protocol",
        "Latency (µs)",
        "Needs GPUDirect",
        "Other defaults",
    ];
    check("aws.md", "Platforms", &heading, platforms);
}
