//! Allocation for handshakes, in which an exhausted heap is an error and never an abort.

use alloc::vec::Vec;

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

pub(crate) fn copied<T: Copy>(values: &[T]) -> Result<Vec<T>, Error> {
    let mut copy = Vec::new();
    extend(&mut copy, values)?;
    Ok(copy)
}

pub(crate) fn extend<T: Copy>(list: &mut Vec<T>, values: &[T]) -> Result<(), Error> {
    list.try_reserve(values.len()).map_err(exhausted)?;
    list.extend_from_slice(values);
    Ok(())
}

pub(crate) fn push<T>(list: &mut Vec<T>, value: T) -> Result<(), Error> {
    list.try_reserve(1).map_err(exhausted)?;
    list.push(value);
    Ok(())
}
