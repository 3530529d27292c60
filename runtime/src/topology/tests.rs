use super::pci::{Bridge, Function, Role};
use super::*;

fn file(name: &str) -> String {
    let folder = env!("CARGO_MANIFEST_DIR");
    format!("{folder}/tests/topologies/{name}-topo.xml")
}

/// A real machine's tree, and its EFA devices as libfabric would list them.
fn machine(name: &str) -> (Topology, Vec<Option<PciAddress>>) {
    let topology = Topology::from_file(file(name)).unwrap();
    let nics = topology.efa_nics().map(Some).collect();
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
    let function = |bus, role| {
        let host = Bridge::Host { domain: 0, bus: 0 };
        let ports = [0xf0, 0xf1, 0xf2].map(|port| Bridge::Pci(on_bus(port)));
        let bridges = [&ports[..], &[host]].concat();
        let function = Function {
            role,
            bridges,
            ..Function::default()
        };
        (on_bus(bus), function)
    };
    let functions = ((0..nics).map(|bus| function(bus, Role::Other)))
        .chain((0x80..0x80 + gpus).map(|bus| function(bus, Role::Gpu)));
    let topology = Topology {
        functions: functions.collect(),
        numa_nodes: vec![0, 1],
    };
    (topology, (0..nics).map(on_bus).map(Some).collect())
}

/// Takes away all GPUs but those on `buses`.
fn keep_gpus(topology: &mut Topology, buses: &[u8]) {
    (topology.functions).retain(|at, it| it.role != Role::Gpu || buses.contains(&at.bus));
}

/// NCCL's file for `nics`, if each runs at `gbps`.
fn xml(
    topology: &Topology,
    nics: &[Option<PciAddress>],
    gbps: u32,
    hidden: Option<Hidden>,
) -> Option<String> {
    let link = |Group { nics: rails, .. }| DeviceLink {
        nic: nics[rails[0]].unwrap(),
        summed_mbps: (rails.len() > 1).then_some(rails.len() as u32 * gbps * 1000),
    };
    let devices: Vec<_> = topology.group(nics).into_iter().map(link).collect();
    topology.nccl_xml(&devices, hidden, 0xc0ffee)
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
fn each_gpu_is_nearest_to_the_device_beside_it_or_else_to_its_neighbours() {
    let nearest = |(topology, nics): (Topology, Vec<_>)| {
        let groups = topology.group(&nics);
        let devices = || groups.iter().map(|it| (nics[it.nics[0]], it.gpu));
        Vec::from_iter(topology.gpus().map(|gpu| topology.nearest(gpu, devices())))
    };
    assert_eq!(nearest(machine("p5.48xl")), [0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(nearest(machine("p5en.48xl")), [0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(nearest(machine("p4d.24xl")), [0, 0, 1, 1, 2, 2, 3, 3]);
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
    keep_gpus(&mut topology, &[0x53, 0x75]);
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
    let topology = Topology::of_this_host().unwrap();
    let functions: Vec<_> = topology
        .functions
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

#[test]
fn a_container_with_one_gpus_nics_keeps_them_together() {
    let (topology, nics) = machine("p5en.48xl");
    assert_eq!(buses(&topology, &nics[2..4]), ["57 58 @ 5a"]);
    assert_eq!(buses(&topology, &nics[1..3]), ["56 @ 59", "57 @ 5a"]);
}

#[test]
fn ena_and_mellanox_are_in_the_tree_and_are_not_taken_for_efa() {
    let xml = std::fs::read_to_string(file("p6-b200.48xl")).unwrap();
    let (topology, nics) = machine("p6-b200.48xl");
    for ids in ["[1d0f:ec20]", "[15b3:1021]"] {
        let lines = xml.lines().filter(|line| line.contains(ids));
        let is_listed = |at: &&PciAddress| lines.clone().any(|it| it.contains(&at.to_string()));
        let found: Vec<_> = topology.functions.keys().filter(is_listed).collect();
        assert!(!found.is_empty() && found.iter().all(|&&at| !nics.contains(&Some(at))));
    }
}

#[test]
fn rails_take_turns_by_their_index_on_the_card_if_all_have_one() {
    let order = |indexes: [Option<u8>; 4]| {
        let (nics, gpu) = (vec![0, 1, 2, 3], None);
        let mut group = Group { nics, gpu };
        group.alternate(|nic| indexes[nic]);
        group.nics
    };
    assert_eq!(order([0, 1, 0, 1].map(Some)), [0, 1, 2, 3]);
    assert_eq!(order([1, 0, 0, 1].map(Some)), [1, 0, 2, 3]);
    assert_eq!(order([1, 1, 0, 0].map(Some)), [2, 0, 3, 1]);
    assert_eq!(order([1, 1, 1, 0].map(Some)), [3, 0, 1, 2]);
    assert_eq!(order([Some(1), Some(0), None, Some(0)]), [0, 1, 2, 3]);
}

#[test]
fn only_a_gpu_on_the_same_switch_is_beside_a_nic() {
    let (mut topology, nics) = machine("p5.48xl");
    keep_gpus(&mut topology, &[0x53]);
    let beside = [nics[3], nics[4], None].map(|nic| topology.has_gpu_beside(nic));
    assert_eq!(beside, [true, false, false]);
}

#[test]
fn nccl_is_told_of_a_link_as_wide_as_each_device_and_of_no_other_nic() {
    let (topology, nics) = machine("p5.48xl");
    let visible = [&nics[..4], &nics[5..7], &nics[31..]].concat();
    assert_eq!(
        xml(&topology, &visible, 100, None).unwrap(),
        r#"<system version="1">
  <cpu numaid="0" host_hash="0xc0ffee">
    <pci busid="0000:45:00.0" class="0x060400">
      <pci busid="0000:4f:00.0" link_speed="32.0 GT/s PCIe" link_width="16"/>
    </pci>
    <pci busid="0000:56:00.0" class="0x060400">
      <pci busid="0000:61:00.0" link_speed="32.0 GT/s PCIe" link_width="8"/>
    </pci>
  </cpu>
  <cpu numaid="1" host_hash="0xc0ffee">
    <pci busid="0000:bc:00.0" class="0x060400">
      <pci busid="0000:c9:00.0"/>
    </pci>
  </cpu>
</system>
"#
    );
    for (name, gbps) in [("p5.48xl", 100), ("p5en.48xl", 200)] {
        let (topology, nics) = machine(name);
        let xml = xml(&topology, &nics, gbps, None).unwrap();
        assert_eq!(xml.matches(r#"link_width="16""#).count(), 8, "{xml}");
    }
}

#[test]
fn nccl_needs_no_file_where_it_sees_all_there_is() {
    let (topology, nics) = machine("p6-b200.48xl");
    for hidden in [None, Some(Hidden::Switches), Some(Hidden::NumaNodes)] {
        assert_eq!(xml(&topology, &nics, 400, hidden), None);
    }
    let (topology, nics) = machine("p4d.24xl");
    assert_eq!(xml(&topology, &nics, 100, None), None);
}

/// The NUMA nodes and the functions, without their attributes.
fn outline(xml: &str) -> String {
    let names = xml.lines().skip(1).filter_map(|it| it.split('"').nth(1));
    Vec::from_iter(names.map(|name| name.trim_start_matches("0000:"))).join(" ")
}

#[test]
fn p4d_gets_its_switches_back() {
    let (mut topology, nics) = machine("p4d.24xl");
    keep_gpus(&mut topology, &[0x10, 0xa0]);
    assert_eq!(
        outline(&xml(&topology, &nics[..2], 100, Some(Hidden::Switches)).unwrap()),
        "0 ffff:10:00.0 10:1b.0 10:1c.0 10:1d.0 ffff:20:00.0 20:1b.0 1 ffff:a0:00.0 a0:1c.0 a0:1d.0"
    );
}

#[test]
fn g5_gets_its_numa_nodes_back() {
    let (mut topology, nics) = one_switch(1, 4);
    (topology.functions.values_mut()).for_each(|it| _ = it.bridges.drain(..3));
    assert_eq!(
        outline(&xml(&topology, &nics, 100, Some(Hidden::NumaNodes)).unwrap()),
        "0 80:00.0 81:00.0 1 00:00.0 82:00.0 83:00.0"
    );
}
