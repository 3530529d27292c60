use std::collections::HashSet;

use multirail_core::memory::{Memory, MemoryKind};
use multirail_core::rail::{Access, Domain as _, Failure, Region as _, Remote, Token};

use crate::harness::{Operation, Pair, TARGET, loopback, on_each_provider, open, pattern};

fn memory_of(bytes: &mut [u8]) -> Memory {
    Memory::new(
        bytes.as_mut_ptr().expose_provenance(),
        bytes.len(),
        MemoryKind::Host,
    )
}

#[test]
fn on_tcp_a_freed_key_does_not_come_back_soon() {
    let domain = open(&loopback());
    let mut bytes = [0; 64];
    let memory = memory_of(&mut bytes);
    let key = || {
        // SAFETY: the bytes are mapped, and no peer gets a key.
        let region = unsafe { domain.register(&memory, Access::Remote) }.unwrap();
        region.remote(memory.start).key
    };
    let keys: HashSet<_> = (0..1000).map(|_| key()).collect();
    assert_eq!(keys.len(), 1000);
}

#[test]
fn impossible_ranges_and_unasked_gpu_memory_are_refused() {
    on_each_provider(|nic| {
        let domain = open(nic);
        let mut bytes = [0; 64];
        let start = memory_of(&mut bytes).start;
        for memory in [
            Memory::new(start, 0, MemoryKind::Host),
            Memory::new(start, usize::MAX, MemoryKind::Host),
            Memory::new(start, 64, MemoryKind::Cuda(0)),
        ] {
            // SAFETY: it is refused before the provider sees it.
            let error = unsafe { domain.register(&memory, Access::Local) }.unwrap_err();
            assert_eq!(error.call, "register");
        }
    });
}

#[test]
fn on_tcp_a_write_needs_a_live_key_the_right_and_room() {
    let nic = loopback();
    let domain = open(&nic);
    let mut bytes = [0; 64];
    let memory = memory_of(&mut bytes);
    // SAFETY: the bytes outlive the regions, and are not looked at until those are gone.
    let register = |access| unsafe { domain.register(&memory, access) }.unwrap();
    let (local, remote) = (register(Access::Local), register(Access::Remote));
    let targets: [Remote; 3] = [
        register(Access::Remote).remote(memory.start),
        local.remote(memory.start),
        remote.remote(memory.start + 1),
    ];
    for target in targets {
        let mut pair = Pair::on(&open(&nic), &domain, 100);
        pair.near.fill(&pattern(0, 64));
        pair.post(
            Operation::Write {
                to: TARGET,
                len: 64,
                target,
                immediate: 0,
            },
            1,
        );
        pair.await_events(1, 0);
        assert!(matches!(
            pair.near.only_event(),
            Err(Failure::Operation(Token(1), _))
        ));
        pair.assert_write_lands(TARGET, 1);
    }
    drop((local, remote));
    assert_eq!(bytes, [0; 64]);
}
