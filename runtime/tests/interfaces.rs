//! Named interfaces, between two hosts that are threads in network namespaces of their own.
#![allow(unsafe_code)]

use std::io::{self, Write};
use std::process::Command;
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::{fs, thread};

use multirail::config::{Config, Protocol};
use multirail::{Endpoint, Runtime};

/// Not the kernel's order. Link `n` has the subnet `10.77.n.0/24`.
const RAILS: [&str; 4] = ["veth2", "veth0", "veth3", "veth1"];
const MESSAGE_BYTES: usize = 4 << 20;
const MESSAGES: usize = 16;

/// Moves this thread, and all that it starts, to a new namespace, which ends with them.
fn leave_the_network() -> io::Result<libc::pid_t> {
    // SAFETY: neither call touches memory.
    unsafe {
        match libc::unshare(libc::CLONE_NEWNET) {
            0 => Ok(libc::gettid()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn ip(arguments: &str) -> io::Result<()> {
    let status = Command::new("ip").args(arguments.split(' ')).status()?;
    (status.success().then_some(())).ok_or(io::Error::other(format!("ip {arguments}: {status}")))
}

fn bring_links_up(host: usize) {
    for link in 0..RAILS.len() {
        ip(&format!(
            "address add 10.77.{link}.{host}/24 dev veth{link}"
        ))
        .unwrap();
        ip(&format!("link set veth{link} up")).unwrap();
    }
}

/// libfabric offers an interface only once the kernel has seen its carrier.
fn await_carriers() {
    let has_carrier = |name: &&str| {
        let shown = Command::new("ip").args(["link", "show", name]).output();
        String::from_utf8_lossy(&shown.unwrap().stdout).contains("state UP")
    };
    while !RAILS.iter().all(has_carrier) {
        thread::yield_now();
    }
}

fn bytes_sent() -> [usize; 4] {
    let table = fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    RAILS.map(|name| {
        let (_, counters) = table.split_once(&format!("{name}:")).unwrap();
        counters.split_whitespace().nth(8).unwrap().parse().unwrap()
    })
}

fn start(names: &[&str], protocol: Protocol) -> Runtime {
    let mut config = Config::default();
    config.provider = Some("tcp".into());
    config.protocol = Some(protocol);
    config.interfaces = names.iter().map(|&name| name.into()).collect();
    config.excluded_tcp_interfaces.push("veth0".into());
    Runtime::new(config).unwrap()
}

fn rails_by_device(runtime: &Runtime) -> Vec<Vec<&str>> {
    (runtime.devices().iter())
        .map(|device| Vec::from_iter(device.rails.iter().map(|nic| &*nic.description().domain)))
        .collect()
}

/// Moves the messages, and returns the share of them that left this host by each interface.
fn shares(here: &Endpoint, there: &Endpoint) -> [f64; 4] {
    let listener = there.listen().unwrap();
    let (connecting, accepting) = (here.connect(&listener.handle()), listener.accept());
    let (sender, receiver) = (connecting.wait().unwrap(), accepting.wait().unwrap());
    let before = bytes_sent();
    for message in 0..MESSAGES {
        let mut buffer = here.buffer(MESSAGE_BYTES).unwrap();
        buffer.fill(message as u8);
        let receiving = receiver.receive(there.buffer(MESSAGE_BYTES).unwrap(), 0);
        let sending = sender.send(buffer, 0);
        assert!(*receiving.wait().unwrap() == *sending.wait().unwrap());
    }
    let after = bytes_sent();
    std::array::from_fn(|rail| {
        (after[rail] - before[rail]) as f64 / (MESSAGES * MESSAGE_BYTES) as f64
    })
}

/// Both protocols on all the links, and RDMA on two of them.
fn start_all() -> [Runtime; 3] {
    [
        start(&RAILS, Protocol::Rdma),
        start(&RAILS[1..3], Protocol::Rdma),
        start(&RAILS, Protocol::SendRecv),
    ]
}

/// Cables this thread to another that runs `other`, unless no links can be made here.
fn with_other_host<T: Send + 'static>(other: fn() -> T) -> Option<JoinHandle<T>> {
    let this_host = match leave_the_network().and_then(|host| ip("link set lo up").map(|()| host)) {
        Ok(host) => host,
        // Unlike `eprintln`, this gets past the test runner's capture.
        Err(why) => {
            let line = format!("SKIPPED a test of veth links, which needs root and `ip`: {why}\n");
            io::stderr().write_all(line.as_bytes()).unwrap();
            return None;
        }
    };
    let (made_links, links_made) = mpsc::channel();
    let other_host = thread::spawn(move || {
        leave_the_network().unwrap();
        ip("link set lo up").unwrap();
        for link in 0..RAILS.len() {
            let peer = format!("peer name veth{link} netns {this_host}");
            ip(&format!("link add veth{link} type veth {peer}")).unwrap();
        }
        bring_links_up(2);
        made_links.send(()).unwrap();
        await_carriers();
        // Sockets belong to the namespace of the thread that opens them.
        other()
    });
    links_made.recv().unwrap();
    bring_links_up(1);
    await_carriers();
    Some(other_host)
}

#[test]
fn each_rails_traffic_leaves_by_its_interface() {
    let Some(other_host) = with_other_host(|| {
        let [all, two, tagged] = start_all();
        [all.open(0), two.open(0), tagged.open(2)].map(Result::unwrap)
    }) else {
        return;
    };
    let [all, two, tagged] = start_all();
    assert_eq!(rails_by_device(&all), [RAILS]);
    assert_eq!(rails_by_device(&tagged), RAILS.map(|name| [name]));

    let ours = [all.open(0), two.open(0), tagged.open(2)].map(Result::unwrap);
    let used = [
        [true; 4],
        [false, true, true, false],
        [false, false, true, false],
    ];
    for ((here, there), used) in ours.iter().zip(other_host.join().unwrap()).zip(used) {
        let shares = shares(here, &there);
        assert_eq!(shares.map(|share| share > 0.002), used, "{shares:?}");
        assert!(shares.iter().sum::<f64>() >= 1.0, "{shares:?}");
    }
}

/// The peer started while all was well, as it does where a switch hides the fault from it.
#[test]
fn a_host_starts_with_a_dead_link_and_its_other_rails_keep_their_places() {
    let Some(other_host) = with_other_host(|| start(&RAILS, Protocol::Rdma).open(0).unwrap())
    else {
        return;
    };
    let there = other_host.join().unwrap();
    ip(&format!("link set {} down", RAILS[0])).unwrap();
    let runtime = start(&RAILS, Protocol::Rdma);
    assert_eq!(
        rails_by_device(&runtime),
        [[1, 1, 2, 3].map(|it| RAILS[it])]
    );
    assert_eq!(runtime.devices()[0].speed_mbps, 3 * 10_000);
    assert_eq!(runtime.devices()[0].rail_names, RAILS);

    let here = runtime.open(0).unwrap();
    let shares = shares(&here, &there);
    let used = shares.map(|share| share > 0.002);
    assert_eq!(used, [false, true, true, true], "{shares:?}");
    self::shares(&there, &here);
}
