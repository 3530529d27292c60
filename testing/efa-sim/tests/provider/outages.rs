//! Paths that are cut and mended while processes run, and processes that are stopped.

use std::io::{Read, stdin};
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Stdio};
use std::{fs, ptr};

use zerocopy::{FromBytes, IntoBytes};

use crate::client::{AGAIN, ANY, Memory, Node, assert_quiet, close, context, introduce, until};
use crate::process::{aborts, folder, is_neighbour, neighbour, passes, put};

const IMPATIENT: (&str, &str) = ("SILENCE_MS", "0");

/// How a read by one NIC from another ends.
fn read_across(from: usize, to: usize) -> i32 {
    let (here, there) = introduce(Node::on_nic(from), Node::on_nic(to));
    here.end(here.read(here.memory(1, ANY), there.memory(1, ANY)))
}

#[test]
fn control_files_cut_and_mend_paths_at_once() {
    passes(&[IMPATIENT], || {
        let working = || [(0, 1), (1, 0), (1, 1), (0, 2)].map(|it| read_across(it.0, it.1) == 0);
        let own = format!("cuts-{}", process::id());
        put("cuts-0", "1:0:requests:both:self");
        assert_eq!(working(), [true; 4]);
        put("cuts", "1:0:requests\n");
        assert_eq!(working(), [false, true, true, true]);
        put(&own, "1:0:replies:out,2:0:late");
        assert_eq!(working(), [false, false, true, false]);
        put(&own, "1:0:requests:both:self");
        assert_eq!(working(), [false, false, false, true]);
        put(&own, "");
        fs::remove_file(folder().join("cuts")).unwrap();
        assert_eq!(working(), [true; 4]);
    });
}

#[test]
fn a_cut_in_a_control_file_counts_from_when_it_appears() {
    passes(&[IMPATIENT], || {
        // Each read takes two packets.
        assert_eq!(read_across(0, 1), 0);
        put("cuts", "1:2:requests");
        assert_eq!(read_across(0, 1), 0);
        put("cuts", "3:0:requests 1:2:requests");
        assert_eq!(read_across(0, 1), 13);
    });
}

#[test]
fn a_mistake_in_a_control_file_ends_the_process() {
    aborts("a cut cannot be \"1:0:request\"", &[], || {
        let (here, there) = introduce(Node::on_nic(0), Node::on_nic(1));
        put("cuts", "1:0:request");
        here.end(here.read(here.memory(1, ANY), there.memory(1, ANY)));
    });
}

/// Sends a message into a cut, and checks that nothing is heard of it.
fn hang(cut: &str) -> (Node, Node, Memory) {
    let (here, there) = introduce(Node::on_nic(0), Node::on_nic(1));
    let room = there.memory(1, ANY);
    (0..2).for_each(|_| assert_eq!(there.receive(room, context()), 0));
    put("cuts", cut);
    assert_eq!(here.send(here.memory(1, ANY).fill(1)), 0);
    assert_quiet(&[here]);
    (here, there, room)
}

#[test]
fn what_hung_in_silence_goes_on_or_fails_when_mended_and_lands_once() {
    for (cut, has_landed, end) in [
        ("1:0:requests:silent", false, 0),
        ("0:0:requests:out:silent", false, 0),
        ("1:0-9:requests:silent", false, 0),
        ("1:0:replies:silent", true, 15),
        ("1:0:late:silent", false, 15),
    ] {
        passes(&[IMPATIENT, ("JITTER_US", "0")], || {
            let (here, there, room) = hang(cut);
            assert_eq!(room.is_all(1), has_landed);
            put("cuts", "");
            assert_eq!(here.end(0), end);
            assert!(there.next().is_ok() && room.is_all(1));
            assert_quiet(&[here, there]);
        });
    }
}

#[test]
fn a_late_packet_outlasts_the_silence_and_its_senders_close() {
    passes(&[IMPATIENT, ("JITTER_US", "0")], || {
        let (here, there, room) = hang("0:0:late:out:silent");
        close(here.endpoint);
        assert_quiet(&[there]);
        put("cuts", "");
        assert!(there.next().is_ok() && room.is_all(1));
    });
}

/// A stopped neighbour, with an endpoint in slot 0 of `here`, on NIC 0.
struct Stopped {
    process: Child,
    here: Node,
    source: Memory,
    target: Memory,
}

impl Stopped {
    fn start(setting: (&str, &str)) -> Self {
        let here = Node::on_nic(0);
        let take = |name| fs::read(folder().join(name));
        if is_neighbour() {
            here.insert(take("initiator").unwrap().try_into().unwrap());
            let target = here.memory(1, ANY);
            let place = [target.start as u64, target.key];
            put("target", [&here.name(), place.as_bytes()].concat());
            _ = stdin().read(&mut [0]);
            process::exit(0);
        }
        put("initiator", here.name());
        let mut command = neighbour(setting);
        // SAFETY: it makes one system call. A failed test must not leave a stopped process behind.
        unsafe {
            command.pre_exec(|| Ok(_ = libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL)));
        }
        let process = command.stdin(Stdio::piped()).spawn().unwrap();
        until(|| take("target").is_ok());
        let (name, [address, key]) = {
            let bytes = take("target").unwrap();
            let (name, place) = bytes.split_first_chunk().unwrap();
            (*name, <[u64; 2]>::read_from_bytes(place).unwrap())
        };
        here.insert(name);
        let source = here.memory(1, ANY);
        let start = ptr::without_provenance_mut(address as usize);
        let target = Memory {
            start,
            key,
            ..source
        };
        let stopped = Self {
            process,
            here,
            source,
            target,
        };
        stopped.signal(libc::SIGSTOP);
        // SAFETY: it only waits, until all of the child's threads have stopped.
        assert!(unsafe { libc::waitpid(stopped.process.id() as _, &mut 0, libc::WUNTRACED) } > 0);
        stopped
    }

    fn signal(&self, signal: i32) {
        // SAFETY: it touches no memory.
        assert_eq!(unsafe { libc::kill(self.process.id() as _, signal) }, 0);
    }

    fn probe(&self) -> isize {
        self.here.write(self.source.first(0), self.target, None)
    }

    fn cut(&self, cuts: &str) {
        put(&format!("cuts-{}", self.process.id()), cuts);
    }
}

#[test]
fn a_stopped_process_answers_empty_writes_and_all_else_waits_for_it() {
    // More than can be unanswered at once.
    const WRITES: usize = 50;
    passes(&[IMPATIENT], || {
        let peer = Stopped::start(IMPATIENT);
        let here = peer.here;
        (0..WRITES).for_each(|_| assert_eq!(here.write(peer.source, peer.target, None), 0));
        assert_eq!(here.write(peer.source.first(0), peer.target, Some(1)), 0);
        assert_quiet(&[here]);
        (0..3).for_each(|_| assert_eq!(here.end(peer.probe()), 0));
        assert_eq!(here.peek(), AGAIN);
        peer.signal(libc::SIGCONT);
        (0..=WRITES).for_each(|_| assert!(here.next().is_ok()));
        assert_quiet(&[here]);
    });
}

#[test]
fn a_cut_hides_whether_a_process_is_stopped_or_gone() {
    passes(&[IMPATIENT], || {
        let mut peer = Stopped::start(IMPATIENT);
        let here = peer.here;
        assert_eq!(here.end(peer.probe()), 0);
        peer.cut("0:0:requests");
        assert_eq!(here.end(peer.probe()), 13);
        peer.cut("0:0:requests:silent");
        assert_eq!(peer.probe(), 0);
        assert_quiet(&[here]);
        peer.cut("");
        assert_eq!(here.end(0), 0);

        peer.cut("0:0:requests:silent");
        peer.process
            .kill()
            .and_then(|()| peer.process.wait())
            .unwrap();
        assert_eq!(peer.probe(), 0);
        assert_quiet(&[here]);
        peer.cut("");
        assert_eq!(here.end(0), 9);
    });
    passes(&[IMPATIENT], || {
        let peer = Stopped::start(("CUT", "0:0:requests"));
        assert_eq!(peer.here.end(peer.probe()), 15);
    });
}
