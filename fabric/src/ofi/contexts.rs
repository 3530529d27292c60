//! The scratch space that `FI_CONTEXT` and `FI_CONTEXT2` providers need for each operation.
//!
//! A context from a queue is compared with the table, and never followed.
//!
//! # Evidence
//!
//! `contexts::tests`, `ofi::tests::a_run_of_errors_comes_through_though_the_first_read_says_to_try_again`
//! and `ofi::tests::a_success_for_nothing_of_ours_is_a_stray`.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use libfabric_sys::bindgen::fi_context2;

const CONTEXT_BYTES: usize = size_of::<fi_context2>();

/// A table of contexts, which never moves. A context's address tells its index.
///
/// Only providers read or write the contexts, so the table must outlive the endpoints that were given any.
#[derive(Debug)]
pub(crate) struct Contexts(Vec<MaybeUninit<fi_context2>>);

// SAFETY: the pointers in a context are the provider's, and providers are thread-safe.
unsafe impl Send for Contexts {}

impl Contexts {
    pub(crate) fn new(count: usize) -> Self {
        Self(Box::new_uninit_slice(count).into_vec())
    }

    pub(crate) fn get(&mut self, index: u16) -> *mut c_void {
        debug_assert!(usize::from(index) < self.0.len());
        self.0.as_mut_ptr().wrapping_add(index.into()).cast()
    }

    /// The index of `context`, or `None` if it is not one of these.
    pub(crate) fn index_of(&self, context: *mut c_void) -> Option<u16> {
        let offset = context.addr().wrapping_sub(self.0.as_ptr().addr());
        let index = offset / CONTEXT_BYTES;
        (index < self.0.len() && offset.is_multiple_of(CONTEXT_BYTES)).then_some(index as u16)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn knows_its_own_contexts_and_no_others() {
        let mut contexts = Contexts::new(3);
        for index in 0..3 {
            let context = contexts.get(index);
            assert_eq!(contexts.index_of(context), Some(index));
            assert_eq!(contexts.index_of(context.wrapping_byte_add(8)), None);
        }
        let before = contexts.get(0).wrapping_byte_sub(CONTEXT_BYTES);
        let after = contexts.get(2).wrapping_byte_add(CONTEXT_BYTES);
        for foreign in [before, after, std::ptr::null_mut()] {
            assert_eq!(contexts.index_of(foreign), None);
        }
    }
}
