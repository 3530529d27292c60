//! Registrations whose pages are shared, or are used again.

use std::collections::HashSet;
use std::{slice, thread};

use memmap2::{MmapMut, MmapRaw};
use multirail_nccl_abi::client::Result;

use crate::buffers::register;
use crate::job::Job;
use crate::rank::pair;
use crate::raw::{RawComm, Span};
use crate::setup::Setup;
use crate::traffic::{KIB, Plan, assert_filled, exchange, fill};

/// # Safety
///
/// As for [`RawComm`], with both spans registered.
unsafe fn carry(
    sender: RawComm<'_>,
    from: Span,
    receiver: RawComm<'_>,
    into: Span,
    seed: usize,
) -> Result<()> {
    let mut sizes = [-1; 2];
    // SAFETY: the caller's promise. Neither slice lives while a request does.
    unsafe {
        fill(slice::from_raw_parts_mut(from.data.cast(), from.size), seed);
        let (receive, send) = (receiver.receive(into)?, sender.send(from)?);
        sender.finish(send, &mut sizes[0])?;
        receiver.finish(receive, &mut sizes[1])?;
        assert_filled(slice::from_raw_parts(into.data.cast(), into.size), seed);
    }
    assert_eq!(sizes, [from.size as i32; 2]);
    Ok(())
}

#[test]
fn small_buffers_outlive_the_first_registration_of_their_page() {
    for (setup, cache_disabled) in Setup::principal()
        .into_iter()
        .flat_map(|setup| [(setup, 0), (setup, 1)])
    {
        // Without eager sends, every byte goes through a key.
        let job = Job::of(1)
            .on(setup)
            .strict()
            .set("OFI_NCCL_EAGER_MAX_SIZE", -1);
        job.set("OFI_NCCL_MR_CACHE_DISABLE", cache_disabled)
            .run(|rank| {
                let plugin = rank.load();
                let context = plugin.init(1)?;
                let comms = pair(&context, &context)?;
                let (sender, receiver) = (
                    RawComm(plugin.table(), comms.0.as_ptr()),
                    RawComm(plugin.table(), comms.1.as_ptr()),
                );
                // An edge for pages of up to 64 KiB.
                let pages = MmapRaw::from(MmapMut::map_anon(128 * KIB).unwrap());
                let edge = (64 * KIB) - pages.as_ptr().addr() % (64 * KIB);
                let before_edge = |distance| pages.as_mut_ptr().wrapping_add(edge - distance);
                // SAFETY: the spans lie apart in `pages`, which outlives their registrations.
                unsafe {
                    let first = sender.register(before_edge(1000), 100)?;
                    let second = sender.register(before_edge(500), 100)?;
                    let across = receiver.register(before_edge(50), 100)?;
                    carry(sender, first, receiver, across, 1)?;
                    sender.deregister(first)?;
                    carry(sender, second, receiver, across, 2)?;
                    let again = receiver.register(before_edge(1000), 100)?;
                    receiver.deregister(across)?;
                    carry(sender, second, receiver, again, 3)?;
                    sender.deregister(second)?;
                    receiver.deregister(again)
                }
            });
    }
}

#[test]
fn four_threads_map_register_send_and_unmap_the_same_addresses() {
    const ROUNDS: usize = 40;
    const PLAN: Plan = Plan::once(&[300 * KIB]);
    for setup in Setup::principal_with_every_memory() {
        Job::of(1).on(setup).strict().run(|rank| {
            let work = |thread: usize| {
                let context = rank.init()?;
                let comms = pair(&context, &context)?;
                let mut addresses = HashSet::new();
                for round in 0..ROUNDS {
                    addresses.insert(register(&comms.0, PLAN.sizes[0])?.as_ptr());
                    exchange(
                        &comms,
                        Plan {
                            seed: thread * ROUNDS + round,
                            ..PLAN
                        },
                    )?;
                }
                assert!(addresses.len() < ROUNDS / 2, "addresses were hardly reused");
                Ok(())
            };
            thread::scope(|scope| {
                let threads = [0, 1, 2, 3].map(|thread| scope.spawn(move || work(thread)));
                threads
                    .into_iter()
                    .try_for_each(|thread| thread.join().unwrap())
            })
        });
    }
}
