//! Four veth pairs between two ranks, each in a network namespace that ends with the job.

use std::fs::File;
use std::io::{self, Write};
use std::process::Command;
use std::{mem, thread};

use crate::rank::Rank;
use crate::traffic::until;

const LINKS: usize = 4;

/// Moves this thread, and all that it starts. Returns the id by which `ip` finds the namespace.
fn enter_namespace() -> io::Result<libc::pid_t> {
    // SAFETY: neither call touches memory.
    let (status, thread) = unsafe { (libc::unshare(libc::CLONE_NEWNET), libc::gettid()) };
    (status == 0)
        .then_some(thread)
        .ok_or_else(io::Error::last_os_error)
}

fn ip(arguments: &str) -> io::Result<String> {
    let output = Command::new("ip").args(arguments.split(' ')).output()?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into()),
        false => Err(io::Error::other(format!("ip {arguments}: {output:?}"))),
    }
}

/// Whether veth links can be made here. If not, it says so on standard error.
pub(super) fn are_possible() -> bool {
    let trial = thread::spawn(|| enter_namespace().and_then(|_| ip("link add type veth")));
    let outcome = trial.join().unwrap();
    if let Err(why) = &outcome {
        let test = thread::current();
        let line = format!(
            "\nSKIPPED the veth links of {}, which need root and `ip`: {why}\n",
            test.name().unwrap()
        );
        // Unlike `eprintln`, this gets past the test runner's capture.
        io::stderr().write_all(line.as_bytes()).unwrap();
    }
    outcome.is_ok()
}

pub(super) fn plug_in(rank: &Rank) {
    let namespace = enter_namespace().unwrap();
    rank.tell(
        &format!("namespace-{}", rank.number),
        namespace.to_string().as_bytes(),
    );
    let other = String::from_utf8(rank.hear(&format!("namespace-{}", 1 - rank.number))).unwrap();
    // A host outlives a process that is killed, so each rank keeps the other's namespace.
    mem::forget(File::open(format!("/proc/{other}/ns/net")).unwrap());
    if rank.number == 0 {
        for link in 0..LINKS {
            ip(&format!(
                "link add veth{link} type veth peer name veth{link} netns {other}"
            ))
            .unwrap();
        }
    }
    rank.barrier("plugged");
    ip("link set lo up").unwrap();
    for link in 0..LINKS {
        ip(&format!(
            "address add 10.77.{link}.{}/24 dev veth{link}",
            rank.number + 1
        ))
        .unwrap();
        set(link, "up");
    }
    // libfabric offers an interface only once the kernel has seen its carrier.
    until(|| ip("link show").unwrap().matches("state UP").count() == LINKS);
}

pub(super) fn set(link: usize, state: &str) {
    ip(&format!("link set veth{link} {state}")).unwrap();
}

/// Both ends vanish, with their addresses.
pub(super) fn delete(link: usize) {
    ip(&format!("link delete veth{link}")).unwrap();
}
