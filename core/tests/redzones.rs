//! Valgrind catches misuse of freelist buffers. Each test runs itself again under it.
#![cfg(feature = "redzones")]
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::io::{ErrorKind, Write};
use std::process::Command;
use std::ptr::NonNull;

use multirail_core::freelist::{Config, FreeList, Hooks};
use multirail_core::memory::HeapPages;

const BUFFER_BYTES: usize = 128;

struct Unregistered;

impl Hooks for Unregistered {
    type Item = ();
    type Registration = ();
    type Error = Infallible;

    fn register(&self, _: NonNull<[u8]>) -> Result<(), Infallible> {
        Ok(())
    }

    fn init(&self) -> Result<(), Infallible> {
        Ok(())
    }
}

type List = FreeList<Unregistered, HeapPages>;

/// Writes a byte the way a software provider does: by address.
fn poke(address: usize) {
    // SAFETY: the tests give addresses within a live block, to which no reference exists.
    unsafe { std::ptr::with_exposed_provenance_mut::<u8>(address).write_volatile(1) };
}

/// Checks that Valgrind reports exactly `bad_writes`, and nothing else, while `scenario` runs.
fn expect_bad_writes(bad_writes: usize, scenario: fn(&List)) {
    let thread = std::thread::current();
    let test = thread.name().unwrap();
    #[expect(
        clippy::explicit_write,
        reason = "the harness would swallow `eprintln!`"
    )]
    let skip = |why| writeln!(std::io::stderr(), "SKIPPED {test}: {why}").unwrap();
    if !crabgrind::VALGRIND_AVAILABLE {
        return skip("Valgrind's headers were not found at build time");
    }
    if crabgrind::valgrind::running_mode().is_valgrind() {
        let config = Config::new(BUFFER_BYTES, 2);
        let list = FreeList::new(config, Unregistered, HeapPages::new(4096)).unwrap();
        list.grow().unwrap();
        return scenario(&list);
    }
    let run = Command::new("valgrind")
        .arg("--undef-value-errors=no")
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", test])
        .output();
    let output = match run {
        Err(error) if error.kind() == ErrorKind::NotFound => return skip("no valgrind on PATH"),
        run => run.unwrap(),
    };
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(
        String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"),
        "{report}"
    );
    assert_eq!(
        report.matches("Invalid write of size 1").count(),
        bad_writes,
        "{report}"
    );
    assert!(
        report.contains(&format!("ERROR SUMMARY: {bad_writes} errors")),
        "{report}"
    );
}

#[test]
fn proper_use_is_not_reported() {
    expect_bad_writes(0, |list| {
        for _reuse in 0..2 {
            let mut entry = list.take().unwrap();
            entry.bytes_mut().fill(7);
            poke(entry.address() + BUFFER_BYTES - 1);
            list.put(entry);
        }
    });
}

#[test]
fn an_overrun_towards_a_taken_neighbour_is_caught() {
    expect_bad_writes(1, |list| {
        let (entry, neighbour) = (list.take().unwrap(), list.take().unwrap());
        poke(entry.address() + BUFFER_BYTES);
        list.put(neighbour);
        list.put(entry);
    });
}

#[test]
fn a_use_after_return_is_caught() {
    expect_bad_writes(1, |list| {
        let entry = list.take().unwrap();
        let address = entry.address();
        list.put(entry);
        poke(address);
    });
}
