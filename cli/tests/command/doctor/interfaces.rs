//! Hosts with several IP interfaces, each host a network namespace.

use std::process::Command;

use super::Diagnosis;
use crate::machine::Machine;
use crate::process::{assert_has, run, skip};

/// `eth0` to `eth4` are each on a subnet, and are cabled to `far0` to `far4`, which have no address.
const PLUG_IN: &str = "
    ip link set lo up
    for n in 0 1 2 3 4; do
        ip link add eth$n type veth peer name far$n
        ip address add 10.77.$n.1/24 dev eth$n
        ip link set far$n up
        ip link set eth$n up
    done
    await() { until ip link show $1 | grep -q $2; do sleep 0.05; done; }
    for n in 0 1 2 3 4; do await eth$n state.UP; done
    pull() { ip link set far$1 down; await eth$1 NO-CARRIER; }";

fn diagnose(variables: &[(&'static str, &str)], change: &str) -> Option<Diagnosis> {
    on_host(variables, change, "doctor --json", Diagnosis::by)
}

/// Has `run` run multirail with `words` after the commands in `change`, unless this user can make no links.
fn on_host<T>(
    variables: &[(&'static str, &str)],
    change: &str,
    words: &str,
    run: impl FnOnce(&mut Command) -> T,
) -> Option<T> {
    const UNSHARE: [&str; 2] = ["--map-root-user", "--net"];
    let mut trial = Command::new("unshare");
    let trial = trial.args(UNSHARE).args("ip link add type veth".split(' '));
    if !trial.output().is_ok_and(|it| it.status.success()) {
        skip("a host with several interfaces, which needs `unshare` and `ip`");
        return None;
    }
    let mut machine = Machine::installed();
    machine.unset("FI_TCP_IFACE").set("NCCL_NET", "Libfabric");
    machine.set("PATH", std::env::var_os("PATH").unwrap());
    for (name, value) in variables {
        machine.set(name, value);
    }
    let script = format!("{PLUG_IN}\n{change}\nPATH=bin exec multirail {words}");
    let mut command = machine.command("unshare");
    Some(run(command.args(UNSHARE).args(["sh", "-ec", &script])))
}

const FOUR: (&str, &str) = ("MULTIRAIL_INTERFACES", "eth1,eth2,eth3,eth4");

#[test]
fn interfaces_that_go_unused_are_named_once_with_the_variable_to_set() {
    let Some(diagnosis) = diagnose(&[], "") else {
        return;
    };
    diagnosis
        .has("rails warning", "no interface is named")
        .has("rails warning", "MULTIRAIL_INTERFACES=eth")
        .has("variables ok", "");
    let diagnosis = diagnose(&[FOUR], "").unwrap();
    diagnosis
        .has("rails ok", "4 NICs, in 1 device")
        .advises_none_of(&["eth"]);
}

#[test]
fn a_dead_link_is_the_fix_and_fails_only_a_job_that_cannot_do_without_it() {
    let change = "pull 2; ip link set eth4 down";
    let Some(diagnosis) = diagnose(&[FOUR], change) else {
        return;
    };
    diagnosis
        .has("plugin ok", "")
        .has("rails warning", "check the cable of eth2")
        .has("rails warning", "sudo ip link set eth4 up")
        .has("rails ok", "2 NICs")
        .advises_none_of(&["reboot", "unset"]);
    for variables in [
        &[FOUR, ("MULTIRAIL_FAILOVER", "no")][..],
        &[("MULTIRAIL_INTERFACES", "eth2")],
        &[("FI_TCP_IFACE", "eth2")],
    ] {
        let diagnosis = diagnose(variables, change).unwrap();
        diagnosis
            .has("plugin failed", "check the cable of eth2")
            .has("rails failed", "check the cable of eth2")
            .advises_none_of(&["reboot", "unset"]);
    }
}

#[test]
fn a_benchmark_that_starts_with_a_dead_link_fails() {
    let words = "bench --json --sizes 8 --iterations 1";
    if let Some((report, _)) = on_host(&[FOUR], "pull 2", words, |it| run(it, 1)) {
        assert_has(&report, "eth2 has no carrier");
    }
}
