use hwlocality::topology::builder::TopologyBuilder;

use super::*;

/// A real machine's tree, and its EFA devices as libfabric would list them.
fn machine(name: &str) -> (Topology, Vec<Option<PciAddress>>) {
    let path = format!(
        "{}/tests/topologies/{name}-topo.xml",
        env!("CARGO_MANIFEST_DIR")
    );
    let xml = std::fs::read_to_string(&path).unwrap();
    let topology = Topology::load(TopologyBuilder::new().from_xml_file(path).unwrap()).unwrap();
    let is_efa = |function: &&PciAddress| {
        let function = format!("pci_busid=\"{function}\"");
        xml.lines()
            .any(|line| line.contains(&function) && line.contains("0200 [1d0f:efa"))
    };
    let nics = topology
        .bridges_above
        .keys()
        .filter(is_efa)
        .copied()
        .map(Some)
        .collect();
    (topology, nics)
}

/// Each group as the buses of its NICs, and then that of its GPU.
fn buses(topology: &Topology, nics: &[Option<PciAddress>]) -> Vec<String> {
    let bus = |pci: Option<PciAddress>| pci.map_or("?".into(), |pci| format!("{:02x}", pci.bus));
    let describe = |group: &Group| {
        let nics: Vec<_> = group.nics.iter().map(|&nic| bus(nics[nic])).collect();
        format!("{} @ {}", nics.join(" "), bus(group.gpu))
    };
    topology.group(nics).iter().map(describe).collect()
}

fn on_bus(bus: u8) -> PciAddress {
    PciAddress {
        domain: 0,
        bus,
        device: 0,
        function: 0,
    }
}

/// One switch with NICs on the buses from 0, and GPUs on those from 0x80.
fn one_switch(nics: u8, gpus: u8) -> (Topology, Vec<Option<PciAddress>>) {
    let gpus: Vec<_> = (0x80..0x80 + gpus).map(on_bus).collect();
    let functions = (0..nics).map(on_bus).chain(gpus.iter().copied());
    let bridges_above = functions.map(|function| (function, vec![1, 0])).collect();
    (
        Topology {
            bridges_above,
            gpus,
        },
        (0..nics).map(on_bus).map(Some).collect(),
    )
}

#[test]
fn p4d_has_four_devices_of_one_rail() {
    let (topology, nics) = machine("p4d.24xl");
    assert_eq!(
        buses(&topology, &nics),
        ["10 @ 10", "20 @ 20", "90 @ 90", "a0 @ a0"]
    );
}

#[test]
fn p5_has_eight_devices_of_four_rails() {
    let (topology, nics) = machine("p5.48xl");
    assert_eq!(
        buses(&topology, &nics),
        [
            "4f 50 51 52 @ 53",
            "60 61 62 63 @ 64",
            "71 72 73 74 @ 75",
            "82 83 84 85 @ 86",
            "93 94 95 96 @ 97",
            "a4 a5 a6 a7 @ a8",
            "b5 b6 b7 b8 @ b9",
            "c6 c7 c8 c9 @ ca"
        ]
    );
}

#[test]
fn p5en_has_eight_devices_of_two_rails() {
    let (topology, nics) = machine("p5en.48xl");
    assert_eq!(
        buses(&topology, &nics),
        [
            "55 56 @ 59",
            "57 58 @ 5a",
            "6e 6f @ 72",
            "70 71 @ 73",
            "87 88 @ 8b",
            "89 8a @ 8c",
            "a0 a1 @ a4",
            "a2 a3 @ a5"
        ]
    );
}

#[test]
fn p6_b200_has_eight_devices_of_one_rail() {
    let (topology, nics) = machine("p6-b200.48xl");
    assert_eq!(
        buses(&topology, &nics),
        [
            "4f @ 51", "50 @ 52", "60 @ 62", "61 @ 63", "71 @ 75", "72 @ 76", "84 @ 86", "85 @ 87"
        ]
    );
}

#[test]
fn the_order_in_which_nics_are_listed_makes_no_difference() {
    let (topology, mut nics) = machine("p5en.48xl");
    let expected = buses(&topology, &nics);
    nics.reverse();
    nics.rotate_left(5);
    assert_eq!(buses(&topology, &nics), expected);
}

#[test]
fn a_container_with_three_of_the_nics_lists_just_those() {
    let (topology, nics) = machine("p5.48xl");
    let visible = [nics[1], nics[2], nics[4]];
    assert_eq!(buses(&topology, &visible), ["50 51 @ 53", "60 @ 64"]);
}

#[test]
fn nics_with_no_gpu_nearby_stand_alone() {
    let (mut topology, nics) = machine("p5.48xl");
    topology.gpus.retain(|gpu| [0x53, 0x75].contains(&gpu.bus));
    assert_eq!(
        buses(&topology, &nics[2..6]),
        ["51 52 @ 53", "60 @ ?", "61 @ ?"]
    );
}

#[test]
fn nics_that_the_tree_does_not_know_stand_alone() {
    let (topology, nics) = one_switch(2, 1);
    let nics = [None, Some(on_bus(0x40)), nics[0], None, nics[1]];
    assert_eq!(
        buses(&topology, &nics),
        ["00 01 @ 80", "40 @ ?", "? @ ?", "? @ ?"]
    );
    assert_eq!(Topology::default().group(&nics).len(), nics.len());
}

#[test]
fn uneven_and_oversized_shares_are_split_evenly() {
    let groups = |nics, gpus| {
        let (topology, nics) = one_switch(nics, gpus);
        buses(&topology, &nics)
    };
    assert_eq!(groups(5, 2), ["00 01 02 @ 80", "03 04 @ 81"]);
    assert_eq!(groups(2, 3), ["00 @ 80", "01 @ 81"]);
    assert_eq!(groups(6, 1), ["00 01 02 @ 80", "03 04 05 @ 80"]);
}

#[test]
fn this_host_loads_without_losing_a_nic() {
    let topology = Topology::of_this_host();
    let functions: Vec<_> = topology
        .bridges_above
        .keys()
        .copied()
        .map(Some)
        .chain([None])
        .collect();
    let grouped: usize = topology
        .group(&functions)
        .iter()
        .map(|group| group.nics.len())
        .sum();
    assert_eq!(grouped, functions.len());
}
