//! Calls that the safe client cannot make, and checks of what a call says.

use std::ffi::{c_int, c_void};
use std::fmt::Debug;
use std::ptr::null_mut;

use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::client::{Result, Table};
use multirail_nccl_abi::{LogFlags, LogLevel, OPTIONAL_RECV_COMPLETION, PtrKind, ResultCode};

use crate::traffic::poll;

pub(crate) type Ptr = *mut c_void;

pub(crate) const NULL: Ptr = null_mut();

/// Asserts that `call` gives `code`, and one warning that has `words` and passes NCCL's filters.
#[track_caller]
pub(crate) fn assert_refused<T: Debug>(
    code: ResultCode,
    words: &str,
    call: impl FnOnce() -> Result<T>,
) {
    let log = Capture::all_threads();
    assert_eq!(call().unwrap_err().code(), Some(code), "{words}");
    let mut warnings = log.lines();
    warnings.retain(|line| line.level == LogLevel::WARN);
    let [warning] = &warnings[..] else {
        panic!("expected one warning with {words:?}, and got {warnings:?}");
    };
    assert!(
        warning.text.starts_with("NET/OFI ") && warning.text.contains(words),
        "{warning:?} lacks {words:?}"
    );
    assert_eq!(warning.flags, LogFlags::ALL);
}

#[track_caller]
pub(crate) fn assert_logged(log: &Capture, words: &str) {
    let lines = log.lines();
    assert!(
        lines.iter().any(|line| line.text.contains(words)),
        "no line has {words:?}"
    );
}

/// A buffer as the ABI names it.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) data: Ptr,
    pub(crate) size: usize,
    pub(crate) mhandle: Ptr,
}

/// One end of a connection, for memory that the caller manages.
///
/// # Safety
///
/// For every method: the connection is open, no other thread makes data calls on it, and memory
/// stays mapped while it is registered and untouched while a request uses it.
#[derive(Clone, Copy)]
pub(crate) struct RawComm<'a>(pub(crate) &'a Table, pub(crate) Ptr);

impl RawComm<'_> {
    pub(crate) unsafe fn register(self, data: *mut u8, size: usize) -> Result<Span> {
        let mut span = Span {
            data: data.cast(),
            size,
            mhandle: NULL,
        };
        // SAFETY: the caller's promise.
        unsafe {
            self.0
                .reg_mr(self.1, span.data, size, PtrKind::HOST, &mut span.mhandle)
        }?;
        Ok(span)
    }

    pub(crate) unsafe fn deregister(self, span: Span) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.dereg_mr(self.1, span.mhandle) }
    }

    /// Retries until there is a request.
    pub(crate) unsafe fn send(self, span: Span) -> Result<Ptr> {
        poll(|| {
            let mut request = NULL;
            // SAFETY: the caller's promise.
            unsafe {
                self.0
                    .isend(self.1, span.data, span.size, 0, span.mhandle, &mut request)
            }?;
            Ok((!request.is_null()).then_some(request))
        })
    }

    /// Retries until there is a request.
    pub(crate) unsafe fn receive(self, span: Span) -> Result<Ptr> {
        // SAFETY: the caller's promise.
        unsafe { self.receive_marked(span, NULL) }
    }

    /// As [`receive`](Self::receive), each time with `mark` in the place for the request.
    pub(crate) unsafe fn receive_marked(
        self,
        Span {
            mut data,
            size,
            mut mhandle,
        }: Span,
        mark: Ptr,
    ) -> Result<Ptr> {
        poll(|| {
            let mut request = mark;
            // SAFETY: the caller's promise.
            unsafe {
                self.0.irecv(
                    self.1,
                    1,
                    &mut data,
                    Some(&mut [size]),
                    &mut 0,
                    &mut mhandle,
                    &mut request,
                )
            }?;
            assert_ne!(request, OPTIONAL_RECV_COMPLETION);
            Ok((!request.is_null()).then_some(request))
        })
    }

    /// Tests `request` until it is done. `sizes` may be null.
    pub(crate) unsafe fn finish(self, request: Ptr, sizes: *mut c_int) -> Result<()> {
        poll(|| {
            let mut done = 0;
            // SAFETY: the caller's promise.
            unsafe { self.0.test(request, &mut done, sizes) }?;
            Ok((done != 0).then_some(()))
        })
    }
}
