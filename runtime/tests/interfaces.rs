//! Named interfaces, between two hosts that are threads in network namespaces of their own.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use multirail::config::{Config, Protocol};
use multirail::{Endpoint, Request, Runtime};

/// Not the kernel's order.
const RAILS: [&str; 4] = ["veth2", "veth0", "veth3", "veth1"];
const MESSAGE_BYTES: usize = 4 << 20;
const MESSAGES: usize = 16;

/// A network namespace. A socket belongs to that of the thread that opens it, and any call may open one.
struct Host(File);

impl Host {
    fn new() -> io::Result<Self> {
        on_own_thread(|| {
            // SAFETY: it touches no memory.
            if unsafe { libc::unshare(libc::CLONE_NEWNET) } != 0 {
                return Err(io::Error::last_os_error());
            }
            ip("link set lo up")?;
            File::open("/proc/thread-self/ns/net").map(Self)
        })
    }

    fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            // SAFETY: it touches no memory.
            let status = unsafe { libc::setns(self.0.as_raw_fd(), libc::CLONE_NEWNET) };
            assert_eq!(status, 0, "{}", io::Error::last_os_error());
            work()
        })
    }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

fn ip(arguments: &str) -> io::Result<()> {
    let status = Command::new("ip").args(arguments.split(' ')).status()?;
    (status.success().then_some(())).ok_or(io::Error::other(format!("ip {arguments}: {status}")))
}

/// Two hosts whose link `n` has the subnet `10.network.n.0/24`, unless no links can be made here.
///
/// Each test has its own `network`: a closing endpoint finds its sockets by their address, among all
/// of this process's.
fn cabled_hosts(network: u8) -> Option<[Host; 2]> {
    let hosts = match Host::new() {
        Ok(first) => [first, Host::new().unwrap()],
        // Unlike `eprintln`, this gets past the test runner's capture.
        Err(why) => {
            let line = format!("SKIPPED a test of veth links, which needs root and `ip`: {why}\n");
            io::stderr().write_all(line.as_bytes()).unwrap();
            return None;
        }
    };
    let second = format!("/proc/{}/fd/{}", std::process::id(), hosts[1].0.as_raw_fd());
    for link in 0..RAILS.len() {
        let name = format!("veth{link}");
        let add = format!("link add {name} type veth peer name {name} netns {second}");
        hosts[0].run(|| ip(&add)).unwrap();
        for (number, host) in (1..).zip(&hosts) {
            let address = format!("address add 10.{network}.{link}.{number}/24 dev {name}");
            host.run(|| ip(&address).and(ip(&format!("link set {name} up"))))
                .unwrap();
        }
    }
    hosts.iter().for_each(|host| host.run(await_carriers));
    Some(hosts)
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

/// Gives up in time, since the other end may have failed.
fn finish<T>(mut request: Request<T>) -> T {
    let outcome = request.wait_for(Duration::from_secs(120));
    outcome.unwrap().expect("it never finished")
}

/// Moves the messages, and returns the share of them that left the first host by each interface.
fn shares((here, ours): (&Host, &Endpoint), (there, theirs): (&Host, &Endpoint)) -> [f64; 4] {
    let (offer, offered) = mpsc::channel();
    let receive = move || {
        let listener = theirs.listen().unwrap();
        offer.send(listener.handle()).unwrap();
        let receiver = finish(listener.accept());
        for message in 0..MESSAGES {
            let buffer = finish(receiver.receive(theirs.buffer(MESSAGE_BYTES).unwrap(), 0));
            assert!(*buffer == vec![message as u8; MESSAGE_BYTES]);
        }
    };
    let send = move || {
        let sender = finish(ours.connect(&offered.recv().unwrap()));
        for message in 0..MESSAGES {
            let mut buffer = ours.buffer(MESSAGE_BYTES).unwrap();
            buffer.fill(message as u8);
            finish(sender.send(buffer, 0));
        }
    };
    let before = here.run(bytes_sent);
    thread::scope(|scope| {
        scope.spawn(|| there.run(receive));
        here.run(send);
    });
    let after = here.run(bytes_sent);
    std::array::from_fn(|rail| {
        (after[rail] - before[rail]) as f64 / (MESSAGES * MESSAGE_BYTES) as f64
    })
}

#[test]
fn each_rails_traffic_leaves_by_its_interface() {
    let Some([here, there]) = cabled_hosts(77) else {
        return;
    };
    let all = here.run(|| start(&RAILS, Protocol::Rdma));
    assert_eq!(rails_by_device(&all), [RAILS]);
    let tagged = here.run(|| start(&RAILS, Protocol::SendRecv));
    assert_eq!(rails_by_device(&tagged), RAILS.map(|name| [name]));

    for (names, protocol, device, used) in [
        (&RAILS[..], Protocol::Rdma, 0, [true; 4]),
        (&RAILS[1..3], Protocol::Rdma, 0, [false, true, true, false]),
        (&RAILS, Protocol::SendRecv, 2, [false, false, true, false]),
    ] {
        let open = || start(names, protocol).open(device).unwrap();
        let shares = shares((&here, &here.run(open)), (&there, &there.run(open)));
        assert_eq!(shares.map(|share| share > 0.002), used, "{shares:?}");
        assert!(shares.iter().sum::<f64>() >= 1.0, "{shares:?}");
    }
}

/// The peer started while all was well, as it does where a switch hides the fault from it.
#[test]
fn a_host_starts_with_a_dead_link_and_its_other_rails_keep_their_places() {
    let Some([here, there]) = cabled_hosts(78) else {
        return;
    };
    let theirs = there.run(|| start(&RAILS, Protocol::Rdma).open(0).unwrap());
    let runtime = here.run(|| {
        ip(&format!("link set {} down", RAILS[0])).unwrap();
        start(&RAILS, Protocol::Rdma)
    });
    assert_eq!(
        rails_by_device(&runtime),
        [[1, 1, 2, 3].map(|it| RAILS[it])]
    );
    assert_eq!(runtime.devices()[0].speed_mbps, 3 * 10_000);
    assert_eq!(runtime.devices()[0].rail_names, RAILS);

    let ours = here.run(|| runtime.open(0).unwrap());
    let shares = shares((&here, &ours), (&there, &theirs));
    let used = shares.map(|share| share > 0.002);
    assert_eq!(used, [false, true, true, true], "{shares:?}");
    self::shares((&there, &theirs), (&here, &ours));
}
