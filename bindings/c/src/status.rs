//! Turns the outcome of a call, or its panic, into a status and a message.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{self, AssertUnwindSafe};

use multirail::config::BadValue;
use multirail::{Error, TransferError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) enum Status {
    Ok = 0,
    Pending = 1,
    ErrorArgument = -1,
    ErrorSetup = -2,
    ErrorMemory = -3,
    ErrorCancelled = -4,
    ErrorTimedOut = -5,
    ErrorWithdrawn = -6,
    ErrorPeer = -7,
    ErrorClosed = -8,
    ErrorSystem = -9,
    ErrorInternal = -10,
}

/// Why a call did not give [`Status::Ok`].
pub(crate) enum Failure {
    Pending,
    Error(Status, String),
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

impl Failure {
    pub(crate) fn argument(message: String) -> Self {
        Self::Error(Status::ErrorArgument, message)
    }

    fn of_panic(payload: &(dyn Any + Send)) -> Self {
        let text = (payload.downcast_ref::<String>().map(String::as_str))
            .or(payload.downcast_ref::<&str>().copied());
        let message = format!("a bug in multirail: {}", text.unwrap_or("a panic"));
        Self::Error(Status::ErrorInternal, message)
    }
}

impl From<BadValue> for Failure {
    fn from(error: BadValue) -> Self {
        Self::Error(Status::ErrorSetup, error.to_string())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use Error::*;
        let status = match &error {
            Address(_) | Descriptor(_) | Argument(_) | OutOfBounds { .. } => Status::ErrorArgument,
            NoSuchDevice { .. } | NoSuchGpu(_) => Status::ErrorArgument,
            Withdrawn(_) => Status::ErrorWithdrawn,
            PeerLost { .. } => Status::ErrorPeer,
            Discovery(_) | Open { .. } => Status::ErrorSetup,
            Memory { .. } | Register { .. } => Status::ErrorMemory,
            TimedOut(_) => Status::ErrorTimedOut,
            Transfer(error) => status_of(error),
            _ => Status::ErrorSystem,
        };
        Self::Error(status, error.to_string())
    }
}

fn status_of(error: &TransferError) -> Status {
    use TransferError::*;
    match error {
        ForeignRegion | ForeignRegistration => Status::ErrorArgument,
        BadCounter(_) | MessageTooLong { .. } => Status::ErrorArgument,
        BadRange { .. } | TooManyRegions(_) => Status::ErrorMemory,
        Cancelled => Status::ErrorCancelled,
        Mismatch { .. } | Protocol(_) | PeerWriteFailed(_) | Aborted => Status::ErrorPeer,
        EngineClosed => Status::ErrorClosed,
        _ => Status::ErrorSystem,
    }
}

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// Runs the body of a function.
pub(crate) fn guard(work: impl FnOnce() -> Result) -> Status {
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    match outcome.unwrap_or_else(|payload| Err(Failure::of_panic(&*payload))) {
        Ok(()) => Status::Ok,
        Err(Failure::Pending) => Status::Pending,
        Err(Failure::Error(status, message)) => {
            let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
            // An exit handler may call us after the thread's locals have gone.
            _ = LAST_ERROR.try_with(|it| it.replace(message));
            status
        }
    }
}

/// The body of a function that frees `handle`.
pub(crate) fn free<T>(handle: Option<Box<T>>) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn multirail_last_error() -> *const c_char {
    (LAST_ERROR.try_with(|it| it.borrow().as_ptr())).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error_with_its_text() {
        assert_eq!(guard(|| panic!("slot\0empty")), Status::ErrorInternal);
        LAST_ERROR.with_borrow(|it| assert_eq!(&**it, c"a bug in multirail: slot empty"));
    }
}
