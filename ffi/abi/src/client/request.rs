//! Sends, receives and flushes in flight.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::buffer::Loan;
use super::{Error, GARBAGE_INT, GARBAGE_PTR, Opaque, Result};
use crate::GROUP_MAX;

/// The calls that make requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Call {
    Isend,
    Irecv,
    Iflush,
}

impl Call {
    fn name(self) -> &'static str {
        match self {
            Self::Isend => "isend",
            Self::Irecv => "irecv",
            Self::Iflush => "iflush",
        }
    }
}

/// A send, receive or flush. Nothing cancels one: if it is dropped unfinished, its buffers can no
/// longer be read or written.
#[derive(Debug)]
#[must_use = "a request makes progress only when tested"]
pub struct Request {
    raw: Opaque,
    /// One per buffer, and none once the request is done.
    loans: ArrayVec<Arc<Loan>, GROUP_MAX>,
    /// False for a flush, which NCCL tests with a null `sizes`.
    has_sizes: bool,
    sizes: ArrayVec<usize, GROUP_MAX>,
}

impl Request {
    /// Interprets what `call` left in its out-parameter.
    pub(super) fn posted(
        call: Call,
        outcome: Result<*mut c_void>,
        loans: ArrayVec<Arc<Loan>, GROUP_MAX>,
    ) -> Result<Option<Self>> {
        if matches!(outcome, Ok(raw) if raw.is_null()) {
            return Ok(None);
        }
        // A call that failed may have started all the same, so errors below abandon the loans.
        let mut request = Self {
            raw: Opaque(null_mut()),
            loans,
            has_sizes: call != Call::Iflush,
            sizes: ArrayVec::new(),
        };
        request.raw = Opaque(outcome?);
        if request.raw.0 == GARBAGE_PTR {
            return Err(Error::BadOutput {
                call: call.name(),
                output: "request",
            });
        }
        Ok(Some(request))
    }

    /// Calls `test` once, and tells whether the request is done. After that, it calls nothing.
    pub fn test(&mut self) -> Result<bool> {
        let Some(loan) = self.loans.first() else {
            return Ok(true);
        };
        let (mut done, mut sizes) = (GARBAGE_INT, [GARBAGE_INT; GROUP_MAX]);
        let sizes_out = if self.has_sizes {
            sizes.as_mut_ptr()
        } else {
            null_mut()
        };
        let context = &loan.comm.context;
        let progress = context.lock_progress();
        // SAFETY: rules 1, 2 and 4 hold, and `sizes` has room for the largest group.
        unsafe { context.table().test(self.raw.0, &mut done, sizes_out) }?;
        drop(progress);

        let bad = |output| Error::BadOutput {
            call: "test",
            output,
        };
        match done {
            0 => return Ok(false),
            GARBAGE_INT => return Err(bad("done flag")),
            _ => {}
        }
        let count = if self.has_sizes { self.loans.len() } else { 0 };
        self.loans.clear();
        let sizes = sizes[..count]
            .iter()
            .map(|&size| usize::try_from(size).map_err(|_| bad("size")));
        self.sizes = sizes.collect::<Result<_>>()?;
        Ok(true)
    }

    /// The bytes moved, per buffer. Empty until the request is done, and for a flush.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    /// The plugin's pointer, for calls through [`Table`](super::Table).
    pub fn as_ptr(&self) -> *mut c_void {
        self.raw.0
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        for loan in &self.loans {
            loan.abandon();
        }
    }
}
