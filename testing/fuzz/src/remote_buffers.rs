//! Descriptions of exported buffers.

use arbitrary::Arbitrary;
use multirail_core::rdma::RemoteBuffer;

use crate::edit::{Tampering, rarely, with_true_checksum};
use crate::flow::Flow;
use crate::world::{GuardedBuffer, Sender, World};
use crate::{Outcome, decode};

const EXPORTED_BYTES: usize = 40_000;

#[derive(Arbitrary, Debug)]
struct Input {
    seed: u8,
    reads: bool,
    offset: u16,
    #[arbitrary(with = rarely)]
    far_offset: Option<u64>,
    len: u16,
    tampering: Tampering,
}

/// Writes or reads through a garbled description. Only the genuine one may work, and only in bounds.
pub fn remote_buffers(input: &[u8]) -> Outcome {
    let input: Input = decode(input);
    World::run(input.seed, false, |world| reach(world, &input))
}

fn reach(world: &World, input: &Input) -> Outcome {
    let (here, there) = (world.engine(2), world.engine(2));
    let (offset, len) = (
        input.far_offset.unwrap_or((input.offset / 2).into()),
        usize::from(input.len / 2),
    );
    let (mut local, mut exported) = (
        GuardedBuffer::new(&here, len),
        GuardedBuffer::new(&there, EXPORTED_BYTES),
    );
    local.bytes().fill(1);
    exported.bytes().fill(2);
    let (mut sender, mut receiver) = world.connect(&here, &there);
    let genuine = receiver.export(exported.slice(EXPORTED_BYTES)).unwrap();

    let forged = input.tampering.apply(genuine.to_bytes());
    let Ok(remote) = RemoteBuffer::from_bytes(&forged) else {
        assert_ne!(forged, genuine.to_bytes());
        return Outcome::Unread;
    };
    assert_eq!(forged, with_true_checksum(forged));
    assert_eq!(RemoteBuffer::from_bytes(&remote.to_bytes()), Ok(remote));

    let start = [Sender::write, Sender::read];
    let start = start[usize::from(input.reads)];
    let started = world.until(|| start(&mut sender, local.slice(len), &remote, offset).transpose());
    let fits = offset.saturating_add(len as u64) <= EXPORTED_BYTES as u64;
    assert_eq!(started.is_ok(), remote == genuine && fits, "{started:?}");

    let (mut expected_here, mut expected_there) = (vec![1; len], vec![2; EXPORTED_BYTES]);
    if let Ok(request) = started {
        assert_eq!(world.until(|| sender.test(request).unwrap()), len);
        match input.reads {
            true => expected_here.fill(2),
            false => expected_there[offset as usize..][..len].fill(1),
        }
    }
    Flow::over((sender, receiver)).assert_works(world);
    assert!(local.bytes() == expected_here && exported.bytes() == expected_there);
    started.map_or(Outcome::Failed, |_| Outcome::Worked)
}
