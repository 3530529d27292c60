//! Sixteen hosts in network namespaces, started as srun starts them.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use serde_json::json;

use super::{Host, WORKLOAD, faults};
use crate::machine::Machine;
use crate::process::skip;

const HOSTS: usize = 16;
/// Each has a bridge and a subnet of its own.
const NETWORKS: [&str; 3] = ["admin", "rail0", "rail1"];

/// A process that keeps a new network namespace until its input is closed.
struct Namespace(Child);

impl Namespace {
    fn new() -> Option<Self> {
        let mut command = Command::new("unshare");
        command.args([
            "--net",
            "sh",
            "-c",
            "ip link set lo up && echo ready && exec cat",
        ]);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut namespace = Self(child.ok()?);
        let ready = BufReader::new(namespace.0.stdout.take()?).lines().next();
        ready.map(|_| namespace)
    }

    fn entry(&self) -> String {
        format!("--net=/proc/{}/ns/net", self.0.id())
    }

    fn run(&self, script: &str) -> bool {
        let mut command = Command::new("nsenter");
        let status = command.args([&self.entry(), "sh", "-ec", script]).status();
        status.is_ok_and(|it| it.success())
    }

    /// Adds a host, whose ports on this switch are named as in `rail0-7`.
    fn plug_in(&self, rank: usize) -> Self {
        let host = Self::new().unwrap();
        let (networks, pid) = (NETWORKS.join(" "), host.0.id());
        assert!(self.run(&format!(
            "for it in {networks}; do ip link add $it-{rank} up master $it type veth peer name $it netns {pid}; done"
        )));
        assert!(host.run(&format!(
            "subnet=0; for it in {networks}; do
               ip address add 10.77.$subnet.{}/24 dev $it; ip link set $it up; subnet=$((subnet + 1))
             done",
            rank + 1
        )));
        host
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

#[test]
fn each_fault_among_sixteen_hosts_is_blamed_on_its_own_host_and_nic() {
    let bridges = NETWORKS.map(|name| format!("ip link add {name} up type bridge"));
    let trial =
        "ip link add type veth; tc qdisc add dev veth0 root tbf rate 1mbit burst 4k limit 1m";
    let Some(switch) = Namespace::new().filter(|it| it.run(&bridges.join(";")) && it.run(trial))
    else {
        return skip("16 hosts in network namespaces, which need root, ip, tc, bridges and veth");
    };
    let namespaces = Vec::from_iter((0..HOSTS).map(|rank| switch.plug_in(rank)));
    // libfabric offers an interface only once the kernel has seen its carrier, which takes up to a
    // second. So all hosts wait at once.
    let carriers = "timeout 60 sh -c 'while ip -br link show type veth | grep -qv \" UP \"; do sleep 0.01; done'";
    assert!(namespaces.iter().all(|host| host.run(carriers)));
    assert!(switch.run("tc qdisc add dev rail1-3 root tbf rate 2mbit burst 4k limit 1m"));
    assert!(switch.run("ip link set rail0-12 nomaster"));

    let mut machine = Machine::installed();
    machine
        .unset("FI_TCP_IFACE")
        .set("MULTIRAIL_INTERFACES", "rail0,rail1");
    machine.set("SLURM_STEP_NODELIST", format!("10.77.0.[1-{HOSTS}]"));
    machine
        .set("SLURM_JOB_ID", "7")
        .set("SLURM_STEP_ID", "0")
        .set("SLURM_LOCALID", "0");
    let mut hosts = Vec::from_iter(namespaces.iter().enumerate().map(|(rank, namespace)| {
        let mut command = machine.command("/usr/bin/nsenter");
        command
            .arg(namespace.entry())
            .arg(machine.path("bin/multirail"));
        command.args(format!("check {WORKLOAD} --json").split(' '));
        command.env("SLURMD_NODENAME", format!("10.77.0.{}", rank + 1));
        Host::start(command.envs((rank == 6).then_some(("OFI_NCCL_EAGER_MAX_SIZE", "-1"))))
    }));
    hosts[0].await_note("measuring");
    hosts[9].signal(Signal::KILL);

    let report = hosts[0].report(1);
    assert_eq!(
        faults(&report),
        ["3 rail1 slow", "9 lost", "12 rail0 failed"],
        "{report:#}"
    );
    assert_eq!(
        [&report["replace"], &report["bad_paths"]],
        [&json!([3, 9, 12]), &json!([])]
    );
    let difference = json!({
        "name": "OFI_NCCL_EAGER_MAX_SIZE", "value": "-1", "ranks": [6], "usual": null, "usual_count": 15,
    });
    assert_eq!(report["differences"], json!([difference]));
    let limit = report["min_bytes_per_second"].as_f64();
    let is_slow = |field| report["hosts"][3]["rails"][1][field].as_f64() < limit;
    assert_eq!(
        ["send_bytes_per_second", "receive_bytes_per_second"].map(is_slow),
        [false, true]
    );
    hosts[15].ends_with(1);
}
