//! Simulated p5s, started as torchrun starts them.

use rustix::process::Signal;

use super::{Host, WORKLOAD, own_address};
use crate::machine::Machine;
use crate::process::assert_has;

#[test]
fn each_fault_is_blamed_on_its_own_host_and_nic() {
    let (mut machine, address) = (Machine::with_efa(), own_address());
    let faults: [&[(&str, &str)]; 6] = [
        &[],
        &[("EFA_SIM_MBPS", "0,0,2,0")],
        &[("EFA_SIM_CUT", "1:0:requests:both")],
        // It would refuse to connect in a job, which is no fault of its NICs.
        &[("NCCL_PROTO", "ll")],
        &[("OFI_NCCL_PROTOCOL", "sendrecv")],
        &[],
    ];
    machine
        .set("TORCHELASTIC_RUN_ID", "none")
        .set("LOCAL_RANK", "0");
    machine
        .set("MASTER_ADDR", address.to_string())
        .set("MASTER_PORT", "29500");
    machine.set("GROUP_WORLD_SIZE", faults.len().to_string());
    let mut hosts = Vec::from_iter(faults.iter().enumerate().map(|(rank, &variables)| {
        let mut command = machine.multirail(&format!(
            "check {WORKLOAD} --bind {address} --name p5-{rank}"
        ));
        Host::start(
            command
                .env("GROUP_RANK", rank.to_string())
                .envs(variables.iter().copied()),
        )
    }));
    hosts[0].await_note("measuring");
    hosts[5].signal(Signal::KILL);

    let (stdout, _) = hosts[0].ends_with(1);
    let picture = stdout.lines().skip(1).take(6).map(|line| &line[..12]);
    let expected = [
        "p5-0    ....",
        "p5-1    ..S.",
        "p5-2    .X..",
        "p5-3    ....",
        "p5-4    ----",
        "p5-5    ----",
    ];
    assert_eq!(Vec::from_iter(picture), expected, "{stdout}");
    let slow = stdout
        .lines()
        .find(|line| line.starts_with("SLOW     p5-1 rdmap81s0 (rail 2 of device 0)"));
    assert!(
        slow.is_some_and(|it| it.contains("sends at") && !it.contains("receives")),
        "{stdout}"
    );
    for expected in [
        "LOST     p5-5: its process ended",
        "DIFFERS  p5-3: NCCL_PROTO is \"ll\", but absent on 5 other hosts",
        "DIFFERS  p5-4: protocol is \"SENDRECV\", but \"RDMA\" on 5 other hosts",
        "FAILED   p5-2 rdmap80s0 (rail 1 of device 0)",
        "Measured 16 NICs, in GPU memory.",
        "\nReplace: p5-1 (rdmap81s0), p5-2 (rdmap80s0), p5-5 (lost)\n",
    ] {
        assert_has(&stdout, expected);
    }
    hosts[1].ends_with(1);
}

#[test]
fn wrong_data_in_gpu_memory_fails_a_rail_and_two_hosts_share_the_suspicion() {
    let (mut machine, address) = (Machine::with_efa(), own_address());
    machine
        .set("MULTIRAIL_CHECK_SECRET", "sesame")
        .set("MULTIRAIL_INTERFACES", "rdmap79s0");
    // The pretend GPU sees a NIC's writes only after a flush.
    machine.set("OFI_NCCL_GDR_FLUSH_DISABLE", "yes");
    let mut hosts = [0, 1].map(|rank| {
        let place =
            format!("--bind {address} --hosts {address},other --rank {rank} --name p5-{rank}");
        Host::start(&mut machine.multirail(&format!("check {WORKLOAD} {place} --json")))
    });
    let report = hosts[0].report(1);
    assert_eq!(
        super::faults(&report),
        ["0 rdmap79s0 suspect", "1 rdmap79s0 suspect"]
    );
    let rail = &report["hosts"][1]["rails"][0];
    assert_has(rail["error"].as_str().unwrap(), "wrong data in message");
    assert_eq!(rail["gpu"], "0000:53:00.0");
    assert_eq!(report["replace"], serde_json::json!([]));
}
