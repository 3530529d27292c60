use glob::Pattern;
use multirail_core::rdma::Protocol;

use super::*;

/// The protocol, latency, need of GPUDirect, duplicates, and number of NCCL's variables.
fn summary(instance_type: &str) -> String {
    let defaults = Instance::of_type(Some(instance_type)).defaults;
    format!(
        "{} {} {} {} {}",
        defaults.protocol.map_or("auto", Protocol::name),
        defaults.latency_us,
        defaults.requires_gpudirect,
        defaults.duplicate_connections,
        defaults.nccl_defaults().count(),
    )
}

#[test]
fn each_instance_type_gets_the_defaults_that_it_had_under_aws_ofi_nccl() {
    for (instance_type, expected) in [
        ("p3dn.24xlarge", "SENDRECV 150 false 4 0"),
        ("p4d.24xlarge", "SENDRECV 75 true 0 2"),
        ("p4de.24xlarge", "SENDRECV 75 true 0 2"),
        ("p5.4xlarge", "SENDRECV 75 false 0 0"),
        ("p5.48xlarge", "RDMA 75 true 0 5"),
        ("P5E.48xlarge", "RDMA 75 true 0 5"),
        ("p5en.48xlarge", "RDMA 35 true 0 6"),
        ("p6-b200.48xlarge", "RDMA 35 true 0 6"),
        ("p6-b300.48xlarge", "RDMA 35 true 0 5"),
        ("p6e-gb200.36xlarge", "RDMA 35 true 0 5"),
        ("p12.96xlarge", "RDMA 35 true 0 5"),
        ("g5.48xlarge", "SENDRECV 75 false 0 0"),
        ("g7e.8xlarge", "SENDRECV 35 false 0 2"),
        ("g7e.24xlarge", "RDMA 35 true 0 2"),
        ("trn1n.32xlarge", "RDMA 75 true 0 0"),
        ("inf2.48xlarge", "SENDRECV 75 true 0 0"),
        ("p3.2xlarge", "auto 75 false 0 0"),
        ("g5.12xlarge", "auto 75 false 0 0"),
        ("../[*\n", "auto 75 false 0 0"),
    ] {
        assert_eq!(summary(instance_type), expected, "{instance_type}");
    }
}

#[test]
fn every_pattern_is_valid_and_an_instance_with_no_name_gets_the_last_row() {
    for pattern in INSTANCE_DEFAULTS.iter().flat_map(|row| row.instance_types) {
        assert!(Pattern::new(pattern).is_ok(), "{pattern}");
    }
    let nameless = Instance::of_type(None);
    assert_eq!(
        (Some(nameless.defaults), nameless.efa_nics),
        (INSTANCE_DEFAULTS.last(), None)
    );
}
