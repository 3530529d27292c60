//! All that differs between providers: what each can do, and how we work around its faults.
//!
//! The rest of the crate never asks which provider it is on. It reads the [`Profile`], opens an
//! [`Endpoint`], posts and polls through [`Workarounds`], and probes a peer's host through its [`Path`].

mod efa;
mod endpoint;
mod profile;
mod retired_ports;
mod tcp;

pub(crate) use self::efa::quota::Reservation;
pub(crate) use self::efa::workarounds::{Workarounds, normalize};
pub(crate) use self::endpoint::{Endpoint, grants_order};
pub(crate) use self::profile::{Profile, needs_second_offer};
pub(crate) use self::tcp::path::Path;

#[cfg(test)]
mod tests {
    use crate::error::RailError;

    impl super::Workarounds {
        pub(crate) const EARLIER_MESSAGE_LOST: RailError =
            super::efa::send_order::EARLIER_MESSAGE_LOST;
    }
}
