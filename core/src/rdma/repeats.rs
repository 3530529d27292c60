//! Knows a `Connect` that comes again, even after its listener has closed.

use alloc::boxed::Box;

use crate::sync::Mutex;

const SETS: usize = if cfg!(loom) { 2 } else { 512 };
const WAYS: usize = 16;

/// The latest few thousand, each by a name that is as good as random.
pub(super) struct Repeats(Mutex<Box<[[u64; WAYS]]>>);

impl Repeats {
    pub(super) fn new() -> Self {
        Self(Mutex::new(alloc::vec![[0; WAYS]; SETS].into()))
    }

    /// Returns whether `name` has been noted. If not, and `to_note`, it is now.
    pub(super) fn check(&self, name: u64, to_note: bool) -> bool {
        let mut sets = self.0.lock();
        // Connections differ in their serial numbers, and listeners everywhere.
        let set = &mut sets[(name >> u16::BITS) as usize % SETS];
        let is_known = name != 0 && set.contains(&name);
        if !is_known && to_note {
            set.rotate_right(1);
            set[0] = name;
        }
        is_known
    }
}
