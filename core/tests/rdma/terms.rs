//! Ends that disagree on the protocol or its version.

use multirail_core::platform::Platform;
use multirail_core::rdma::{Error, Handle};
use multirail_core::sim::{Fate, Kind};

use crate::rig::Rig;

/// `handle` as `version` would have made it.
fn of_version(handle: Handle, version: u16) -> Handle {
    let mut bytes = handle.to_bytes();
    bytes[4..6].copy_from_slice(&version.to_le_bytes());
    let checksum = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI).checksum(&bytes[..124]);
    bytes[124..].copy_from_slice(&checksum.to_le_bytes());
    Handle::from_bytes(&bytes).unwrap()
}

#[test]
fn both_ends_of_different_protocols_fail_and_name_both() {
    let rig = Rig::hostile(1);
    let (rdma, tagged) = (rig.engine(4), rig.tagged_engine());
    for (from, to) in [(&rdma, &tagged), (&tagged, &rdma)] {
        let mut listener = to.listen().unwrap();
        let mut connecting = from.connect(&listener.handle()).unwrap();
        let errors = [
            (rig.wait(|| connecting.poll()).unwrap_err(), from, to),
            (rig.wait(|| listener.accept()).unwrap_err(), to, from),
        ];
        for (error, we, peer) in errors {
            let (ours, theirs) = (we.protocol(), peer.protocol());
            let expected =
                format!("the peer speaks {theirs} version 11, and we speak {ours} version 11");
            assert!(error.to_string().starts_with(&expected), "{error}");
        }
        assert!(listener.accept().unwrap().is_none(), "it is reported once");
        let (mut sender, mut receiver) = rig.connect(to, to);
        rig.transfer(&mut sender, &mut receiver, 100);
    }
}

#[test]
fn a_listener_of_another_version_is_told_in_bytes_that_never_change() {
    let rig = Rig::calm();
    let listener = rig.engine(1).listen().unwrap();
    let seen = rig.watch(|_| Fate::Deliver);
    let handle = of_version(listener.handle(), 77);
    let mut connecting = rig.tagged_engine().connect(&handle).unwrap();
    let error = rig.wait(|| connecting.poll()).unwrap_err().to_string();
    assert!(
        error.contains("RDMA version 77, and we speak SENDRECV version 11"),
        "{error}"
    );

    let token = &handle.to_bytes()[6..14];
    let sent: Vec<_> = seen
        .of(Kind::Send)
        .into_iter()
        .map(|seen| seen.message)
        .collect();
    assert_eq!(sent, [[&[8], token, &[11, 0, 1], &[0; 16]].concat()]);
}

#[test]
fn a_listener_that_cannot_be_told_does_not_hide_the_cause() {
    for fate in [Fate::Hold, Fate::Fail, Fate::Reject] {
        let rig = Rig::calm();
        let listener = rig.engine(1).listen().unwrap();
        rig.watch(move |_| fate);
        let mut connecting = rig.tagged_engine().connect(&listener.handle()).unwrap();
        let error = rig.wait(|| {
            rig.network.pause();
            connecting.poll()
        });
        assert!(
            matches!(error, Err(Error::Mismatch { .. })),
            "{fate:?}: {error:?}"
        );
        assert!(rig.network.now().0 < 2_100_000_000);
    }
}
