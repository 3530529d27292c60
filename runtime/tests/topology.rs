//! Trees of real machines, and files that hold none.

use std::fs;
use std::path::{Path, PathBuf};

use multirail::config::Config;
use multirail::discovery::discover;
use multirail::topology::{Node, Topology};

fn file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/topologies/{name}-topo.xml"))
}

fn draw(nodes: &[Node], depth: usize) -> String {
    let line = |node: &Node| format!("{:depth$}{}\n", "", node.part);
    (nodes
        .iter()
        .map(|node| line(node) + &draw(&node.children, depth + 1)))
    .collect()
}

fn draw_file(bytes: impl AsRef<[u8]>) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let topology = Topology::from_file(&file).map_err(|error| error.to_string())?;
    Ok(draw(&topology.efa_tree(), 0))
}

#[test]
fn a_file_gives_numa_nodes_switches_gpus_and_devices() {
    let tree = draw_file(fs::read(file("p5en.48xl")).unwrap()).unwrap();
    let start = "\
NUMA node 0
 Host bridge 0000:44
  Switch 0000:45:00.0
   GPU 0000:59:00.0 GH100 [H200 SXM 141GB]
   GPU 0000:5a:00.0 GH100 [H200 SXM 141GB]
   Device 0, beside GPU 0000:59:00.0
    NIC 0000:55:00.0 rdmap85s0
    NIC 0000:56:00.0 rdmap86s0
   Device 1, beside GPU 0000:5a:00.0
    NIC 0000:57:00.0 rdmap87s0
    NIC 0000:58:00.0 rdmap88s0
 Host bridge";
    assert!(tree.starts_with(start), "{tree}");

    for (name, expected) in [
        ("p4d.24xl", [2, 0, 8, 4, 4]),
        ("p5.48xl", [2, 8, 8, 8, 32]),
        ("p5en.48xl", [2, 4, 8, 8, 16]),
        ("p6-b200.48xl", [2, 4, 8, 8, 8]),
    ] {
        let tree = draw(&Topology::from_file(file(name)).unwrap().efa_tree(), 0);
        let count = |kind| {
            tree.lines()
                .filter(|it| it.trim().starts_with(kind))
                .count()
        };
        let kinds = ["NUMA node", "Switch", "GPU", "Device", "NIC"];
        assert_eq!(kinds.map(count), expected, "{tree}");
    }
}

#[test]
fn a_device_with_no_pci_data_is_at_the_top() {
    let devices = discover(&Config::loopback(2)).unwrap();
    let tree = Topology::from_file(file("p4d.24xl"))
        .unwrap()
        .tree(&devices);
    assert_eq!(draw(&tree[2..], 0), "Device 0\n NIC lo\n NIC lo\n");
}

#[test]
fn a_file_may_be_saved_on_windows_or_pasted_and_its_names_stay_text() {
    let xml = fs::read_to_string(file("p4d.24xl")).unwrap();
    let expected = draw_file(&xml).unwrap();
    let windows = format!("\u{feff}{}", xml.replace('\n', "\r\n"));
    let annotated = xml.replace("<object ", "\n<!-- <object/>\n -->\n\n<object ");
    for variant in [windows, format!("\n  {xml}"), annotated] {
        assert_eq!(draw_file(variant).as_ref(), Ok(&expected));
    }
    let tree = draw_file(xml.replace("rdmap16s27", "a&#10;b")).unwrap();
    assert!(tree.contains(r"NIC 0000:10:1b.0 a\nb"), "{tree}");
}

#[test]
fn a_file_that_is_no_topology_gets_an_error_that_says_so() {
    const NOT_HWLOC: &str = "is not a topology that hwloc can read";
    let xml = fs::read_to_string(file("p4d.24xl")).unwrap();
    let damaged = xml.replace(r#" bridge_type="0-1""#, "");
    for (bytes, words) in [
        (&b""[..], NOT_HWLOC),
        (b"00:00.0 Host bridge: Intel", NOT_HWLOC),
        (b"<html></html>", NOT_HWLOC),
        (b"<topology version=\"2.0\"/>", NOT_HWLOC),
        (b"<topology\0", NOT_HWLOC),
        (&xml.as_bytes()[..xml.len() / 2], NOT_HWLOC),
        (damaged.as_bytes(), NOT_HWLOC),
        (b"<system version=\"1\"></system>", "for NCCL, not hwloc"),
        (b"\xff\xfe<\0", "UTF-8"),
    ] {
        let error = draw_file(bytes).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
    for (path, words) in [
        ("/", "Is a directory"),
        ("/no/such.xml", "No such file"),
        ("/dev/zero", NOT_HWLOC),
    ] {
        let error = Topology::from_file(path).unwrap_err().to_string();
        assert!(error.contains(path) && error.contains(words), "{error}");
    }
}
