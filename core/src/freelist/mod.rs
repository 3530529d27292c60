//! A lock-free pool of items, each with a buffer in registered pages.
//!
//! The pool grows in blocks. A block's pages hold only buffers; links and items live on the heap,
//! out of a NIC's reach. Free entries form a stack whose head is one word: the index of the top
//! entry and a count of changes, which is what defeats ABA.
//!
//! # Threads
//!
//! An engine keeps its packets and request records in freelists. Whichever thread holds the
//! engine's lock takes and puts them, through a small array of its own that serves most messages.
//! The thread that calls `Engine::upkeep` grows the list meanwhile, outside that lock. So in the
//! plugin takers never race each other; what races them is growth.
//!
//! | Operation | Progress |
//! | --- | --- |
//! | `take`, `put`, dropping a [`Guard`] | lock-free; no allocation |
//! | `grow` | lock-free apart from the allocator, `Pages` and the hooks; holds nothing while in them |
//! | `capacity` | wait-free |
//!
//! # Access rules
//!
//! 1. A node is either on the stack, or owned by one [`Entry`], or part of a block still being
//!    added. Its owner alone touches its item and buffer, and writes its link.
//! 2. A node's link may be *read* by any thread at any time, so a block that was added lives as
//!    long as the list.
//! 3. Pushing is a Release and reading the head an Acquire. That hands over the item, the buffer
//!    and the directory's record of the block.
//! 4. A block with an entry still out is never freed.
//!
//! # Trusted
//!
//! - The head's change count has 40 bits. ABA needs a thread to stall inside `take` for an exact
//!   multiple of 2^40 changes, which is three hours at 100 million a second.
//! - Whoever gives a buffer's address to a NIC keeps the entry, and leaves its bytes alone, until
//!   the NIC is done.
//!
//! # Evidence
//!
//! Models are in `loom-tests/tests/freelist.rs`, and tests beside this module.
//!
//! | Invariant | Evidence |
//! | --- | --- |
//! | An entry has one owner, who sees what the last owner wrote. | model `three_threads_share_two_entries`; test `agrees_with_a_stack` |
//! | A head that changed and changed back is noticed (ABA). | model `a_head_that_left_and_came_back_is_noticed` |
//! | A new block is complete before any of its entries is taken. | models `growth_races_take`, `two_growers_race_a_taker` |
//! | Racing growth stops exactly at the cap. | models `three_growers_stop_exactly_at_the_cap`, `a_failed_growth_does_not_use_up_the_cap` |
//! | No entry is ever lost. | model `spurious_failures_lose_no_entry`; test `keeps_its_capacity_through_millions_of_cycles` |
//! | A guard puts its entry back once, and before it lets go of its list. | models `guards_hand_one_entry_from_thread_to_thread`, `the_last_guard_frees_the_list`; tests `a_guard_*` |
//! | A failed growth changes and leaks nothing. | `core/tests/fail_each_step.rs` |
//! | Buffers are aligned, disjoint and inside their registration. | test `buffers_are_aligned_zeroed_registered_and_apart` |
//! | A registration is dropped before its pages are unmapped. | test `a_block_is_undone_in_reverse_order` |
//! | A block with an entry out is leaked, never freed. | test `an_entry_outlives_its_list_and_keeps_only_its_own_block` |
//! | An entry cannot be put in another list: `put` panics. | test `refuses_an_entry_of_another_list` |
//!
//! With the `redzones` feature, Valgrind reports an overrun or a use after return by the CPU
//! (`core/tests/redzones.rs`).
#![allow(unsafe_code)]

mod block;
mod config;
mod directory;
mod entry;
mod guard;
mod list;
mod redzones;
#[cfg(test)]
mod tests;

pub use self::config::{Config, ConfigError, GrowError, Hooks};
pub use self::entry::Entry;
pub use self::guard::Guard;
pub use self::list::{EntryOf, FreeList};
