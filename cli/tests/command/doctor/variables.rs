//! Variables that are wrong, that conflict or that do harm.

use super::{Diagnosis, NCCL, add_nccl, healthy, limit_locked_memory};
use crate::machine::Machine;

#[test]
fn a_value_that_stops_the_plugin_fails() {
    Diagnosis::of(healthy().set("OFI_NCCL_CQ_SIZE", "lots"))
        .has("plugin failed", "does not start")
        .has("plugin failed", "correct it, or unset it")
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
    Diagnosis::of(machine.set("NCCL_P2P_LL_THRESHOLD", "0x0")).has("variables ok", "");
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
        ("FI_EFA_FORK_SAFE", "1\r", "On"),
        ("FI_EFA_USE_DEVICE_RDMA", "No", "1"),
        ("FI_LOG_LEVEL", "DEBUG", "debug "),
        ("NCCL_DMABUF_ENABLE", "true", "0x1"),
        ("NCCL_NET_GDR_LEVEL", "LOC", "loc"),
        ("NCCL_P2P_DISABLE", "01", "yes"),
        ("OFI_NCCL_GDR_FLUSH_DISABLE", " yes\r", "0"),
        ("OFI_NCCL_MR_CACHE_DISABLE", "1", ""),
    ];
    let (mut harmed, mut unharmed) = (healthy(), healthy());
    for (name, harmful, harmless) in settings {
        harmed.set(name, harmful);
        unharmed.set(name, harmless);
    }
    Diagnosis::of(&unharmed).complaints(0);
    let diagnosis = Diagnosis::of(harmed.set("RDMAV_FORK_SAFE", ""));
    for name in settings
        .map(|(name, ..)| name)
        .into_iter()
        .chain(["RDMAV_FORK_SAFE"])
    {
        diagnosis.has("variables warning", &format!("unset {name}"));
    }
}

#[test]
fn a_value_that_its_reader_dies_of_fails_only_where_it_is_read() {
    let settings = [
        ("FI_EFA_USE_DEVICE_RDMA", "1\r"),
        ("FI_EFA_IFACE", ""),
        ("NCCL_ALGO", "ring, tree"),
        ("NCCL_PROTO", "simple,fast"),
    ];
    let (mut reading, mut deaf) = (healthy(), Machine::installed());
    add_nccl(&deaf, NCCL, "2.21.5", 6..=8);
    limit_locked_memory(&deaf, "unlimited");
    deaf.set("NCCL_NET", "Libfabric")
        .set("RDMAV_FORK_SAFE", "1");
    for (name, value) in settings {
        reading.set(name, value);
        // A libfabric that has the provider reads this one on any host.
        if name != "FI_EFA_IFACE" {
            deaf.set(name, value);
        }
    }
    let diagnosis = Diagnosis::of(&reading);
    for (name, _) in settings {
        diagnosis.has("variables failed", &format!("unset {name}"));
    }
    Diagnosis::of(&deaf).has("variables ok", "none conflicts");
}

#[test]
fn a_sites_ban_on_ll128_is_made_safe_or_else_the_value_to_use_is_named() {
    let machine = Machine::installed();
    machine.write("etc/nccl.conf", "NCCL_NET=Libfabric\nNCCL_PROTO=^LL128\n");
    add_nccl(&machine, NCCL, "2.27.5", 6..=10);
    Diagnosis::of(&machine)
        .has("variables ok", "")
        .has("tuning ok", "allows them only inside a host");
    // This release would not tell the plugin if it overruled the tuner.
    add_nccl(&machine, NCCL, "2.21.5", 6..=8);
    Diagnosis::of(&machine).has("variables failed", "set it to simple");
}

#[test]
fn a_folder_or_an_interface_that_does_not_exist_is_only_warned_of() {
    let mut machine = healthy();
    let root = machine.path("");
    machine
        .set("MULTIRAIL_TRACE_DIR", &root)
        .set("NCCL_SOCKET_IFNAME", "absent,l")
        .set("OFI_NCCL_EXCLUDE_TCP_IF", "lo, docker0");
    Diagnosis::of(&machine).complaints(0);
    machine
        .set("MULTIRAIL_TRACE_DIR", root.join("traces"))
        .set("NCCL_SOCKET_IFNAME", "=l")
        .set("OFI_NCCL_EXCLUDE_TCP_IF", "lo,absent0")
        .set("FI_TCP_IFACE", "absent1");
    Diagnosis::of(&machine)
        .complaints(4)
        .has("variables warning", "leave no trace: No such file")
        .has("variables warning", "matches no interface")
        .has("variables warning", r#"no interface "absent0""#)
        .has("variables warning", r#"no interface "absent1""#);
}

#[test]
fn the_plugins_name_gives_a_tuner_and_a_library_that_has_none_is_warned_of() {
    let mut machine = healthy();
    Diagnosis::of(machine.set("NCCL_TUNER_PLUGIN", "libnccl-net.so")).complaints(0);
    machine.compile("lib/multirail/libnccl-net-other.so", "", &[]);
    Diagnosis::of(machine.set("NCCL_TUNER_PLUGIN", "libnccl-net-other.so"))
        .complaints(1)
        .has("variables warning", "libnccl-net-other.so, which has none");
}
