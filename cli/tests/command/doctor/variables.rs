//! Variables that are wrong, that conflict or that do harm.

use super::{Diagnosis, healthy};

#[test]
fn a_value_that_stops_the_plugin_fails() {
    Diagnosis::of(healthy().set("OFI_NCCL_CQ_SIZE", "lots"))
        .has("plugin failed", "does not start")
        .has(
            "variables failed",
            r#"OFI_NCCL_CQ_SIZE="lots" is not valid"#,
        )
        .has("rails skipped", "");
}

#[test]
fn nccl_net_must_name_the_plugin() {
    let mut machine = healthy();
    Diagnosis::of(machine.unset("NCCL_NET"))
        .complaints(1)
        .has("variables warning", "falls back to sockets");
    Diagnosis::of(machine.set("NCCL_NET", "Socket"))
        .complaints(1)
        .has("variables failed", "export NCCL_NET=Libfabric");
}

#[test]
fn the_files_of_nccl_count_where_the_environment_is_silent() {
    let mut machine = healthy();
    machine.write(
        "etc/nccl.conf",
        "NCCL_NET=IB\r\nNCCL_P2P_DISABLE=1\nOFI_NCCL_FORCE_NUM_RAILS=2\n",
    );
    Diagnosis::of(&machine)
        .complaints(1)
        .has("variables warning", "etc/nccl.conf)")
        .has("rails ok", "2 NICs");
    machine.write(".nccl.conf", "NCCL_P2P_DISABLE=0");
    Diagnosis::of(&machine).complaints(0);
    let named = machine.write("named.conf", "NCCL_NET_PLUGIN=none");
    Diagnosis::of(machine.set("NCCL_CONF_FILE", named))
        .complaints(2)
        .has("plugin failed", "named.conf) turns plugins off");
}

#[test]
fn a_protocol_that_the_fabric_cannot_carry_fails() {
    let mut machine = healthy();
    Diagnosis::of(machine.set("NCCL_PROTO", "LL128")).complaints(0);
    Diagnosis::of(machine.set("EFA_SIM_PROFILE", "p5en"))
        .has("variables failed", "unset NCCL_PROTO, or set it to simple");
    machine
        .set("NCCL_PROTO", "simple")
        .set("NCCL_NET_SHARED_BUFFERS", "0");
    Diagnosis::of(machine.set("NCCL_P2P_LL_THRESHOLD", "1024")).has(
        "variables failed",
        "unset NCCL_P2P_LL_THRESHOLD, or set it to 0",
    );
}

#[test]
fn what_the_plugin_warns_of_is_passed_on() {
    Diagnosis::of(healthy().set("NCCL_TOPO_FILE", "/no/such.xml"))
        .complaints(1)
        .has("variables warning", "NCCL will ignore NCCL_TOPO_FILE");
}

#[test]
fn a_misspelt_name_is_warned_of_once_and_stray_space_not_at_all() {
    Diagnosis::of(
        healthy()
            .set("MULTIRAIL_FAILOVR", "no")
            .set("FI_PROVIDER", "efa\r")
            .set("NCCL_NET", "ofi "),
    )
    .complaints(1)
    .has("variables warning", "did you mean MULTIRAIL_FAILOVER?");
}

#[test]
fn each_harmful_value_is_warned_of_and_no_other() {
    let settings = [
        ("FI_EFA_FORK_SAFE", "0", "1"),
        ("FI_EFA_USE_DEVICE_RDMA", "No", "1"),
        ("FI_LOG_LEVEL", "debug", "warn"),
        ("NCCL_DMABUF_ENABLE", "0", "1"),
        ("NCCL_NET_GDR_LEVEL", "loc", "PHB"),
        ("NCCL_P2P_DISABLE", "1", "0"),
        ("OFI_NCCL_GDR_FLUSH_DISABLE", " yes\r", "0"),
        ("OFI_NCCL_MR_CACHE_DISABLE", "1", ""),
    ];
    let (mut harmed, mut unharmed) = (healthy(), healthy());
    for (name, harmful, harmless) in settings {
        harmed.set(name, harmful);
        unharmed.set(name, harmless);
    }
    Diagnosis::of(&unharmed).complaints(0);
    let diagnosis = Diagnosis::of(harmed.set("RDMAV_FORK_SAFE", "1"));
    for name in settings
        .map(|(name, ..)| name)
        .into_iter()
        .chain(["RDMAV_FORK_SAFE"])
    {
        diagnosis.has("variables warning", &format!("unset {name}"));
    }
}
