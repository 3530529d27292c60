//! Which exception each error becomes.

use multirail::{Error, TransferError};
use pyo3::prelude::*;

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// The name of a class in `multirail._errors`, and a message. It can be made without the GIL.
#[derive(Clone)]
pub(crate) struct Failure(pub(crate) &'static str, pub(crate) String);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let class = match &error {
            Error::Transfer(cause) => class_of(cause),
            Error::Discovery(_) | Error::Open { .. } => "DeviceError",
            Error::NoSuchDevice { .. } | Error::NoSuchGpu(_) => "DeviceError",
            Error::OutOfBounds { .. } => "OutOfBounds",
            Error::Withdrawn(_) => "RegionWithdrawn",
            Error::PeerLost { .. } => "PeerLost",
            Error::Register { .. } | Error::Memory { .. } | Error::Driver(_) => {
                "RegistrationFailed"
            }
            Error::Address(_) => "BadAddress",
            Error::Descriptor(_) => "BadDescriptor",
            Error::Argument(_) => "BadArgument",
            Error::TimedOut(_) => "TimedOut",
            _ => "Error",
        };
        Self(class, error.to_string())
    }
}

fn class_of(error: &TransferError) -> &'static str {
    use TransferError as E;
    match error {
        E::Rail { .. } | E::PeerWriteFailed(_) => "DeviceError",
        E::Cancelled => "Cancelled",
        E::EngineClosed => "Closed",
        E::TooManyRegions(_) => "RegistrationFailed",
        E::ForeignRegion | E::ForeignRegistration | E::BadCounter(_) | E::MessageTooLong { .. } => {
            "BadArgument"
        }
        _ => "Error",
    }
}

impl From<Failure> for PyErr {
    fn from(Failure(class, message): Failure) -> Self {
        Python::attach(|py| {
            let errors = py.import("multirail._errors");
            let exception = errors.and_then(|it| it.call_method1(class, (message,)));
            exception.map_or_else(|error| error, Self::from_value)
        })
    }
}
