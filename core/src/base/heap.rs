//! Allocation for handshakes, in which an exhausted heap is an error and never an abort.

pub(crate) use allocator_api2::boxed::Box;

use super::error::Error;
use crate::sync::{FallibleArc, try_share};

/// For `map_err`, after any call that failed to allocate.
pub(crate) fn exhausted<E>(_: E) -> Error {
    Error::OutOfMemory
}

pub(crate) fn boxed<T>(value: T) -> Result<Box<T>, Error> {
    Box::try_new(value).map_err(exhausted)
}

pub(crate) fn share<T>(value: T) -> Result<FallibleArc<T>, Error> {
    try_share(value).ok_or(Error::OutOfMemory)
}
