//! `fid_ep`: opening, options and closing.

use std::mem::ManuallyDrop;
use std::ptr::{self, null_mut};
use std::sync::{Arc, RwLock};

use libfabric_sys::bindgen as sys;
use multirail_core::rail::Address;

use super::fid::Fid;
use super::queues::Queues;
use crate::error::{RailError, Result, check};

/// The traffic class that leaves the choice to the provider.
pub(crate) const DEFAULT_CLASS: u32 = sys::FI_TC_UNSPEC;

/// An endpoint that is bound to its queues.
#[derive(Debug)]
pub(crate) struct Endpoint {
    pub(super) fid: ManuallyDrop<Fid<sys::fid_ep>>,
    pub(super) confirms_delivery: bool,
    close_lock: Option<&'static RwLock<()>>,
    queues: Arc<Queues>,
}

impl Endpoint {
    /// Opens an endpoint in the traffic class `tclass`. It takes options until it is [enabled](Self::enable).
    ///
    /// `confirms_delivery` says that transmits need no `FI_DELIVERY_COMPLETE` to succeed only once
    /// the peer has them. The endpoint holds `close_lock` for reading while it closes.
    pub(crate) fn open(
        queues: &Arc<Queues>,
        tclass: u32,
        confirms_delivery: bool,
        close_lock: Option<&'static RwLock<()>>,
    ) -> Result<Self> {
        let (domain, info) = (queues.domain.fid.as_ptr(), queues.domain.info.try_clone()?);
        if tclass != DEFAULT_CLASS {
            // SAFETY: the copy is ours alone, and has its attributes.
            unsafe { (*(*info.as_ptr()).tx_attr).tclass = tclass };
        }
        // SAFETY: the domain was opened from this same entry.
        let open = |out| unsafe { sys::fi_endpoint(domain, info.as_ptr(), out, null_mut()) };
        let endpoint = Self {
            // SAFETY: that call stores a new endpoint.
            fid: ManuallyDrop::new(unsafe { Fid::open("fi_endpoint", open) }?),
            confirms_delivery,
            close_lock,
            queues: Arc::clone(queues),
        };
        let both_directions = sys::FI_TRANSMIT | sys::FI_RECV;
        for (object, flags) in [
            (queues.completions.as_fid(), both_directions),
            (queues.addresses.as_fid(), 0),
            (queues.events.as_fid(), 0),
        ] {
            // SAFETY: the endpoint keeps each of these open.
            let status = unsafe { sys::fi_ep_bind(endpoint.fid.as_ptr(), object, flags.into()) };
            check("fi_ep_bind", status)?;
        }
        Ok(endpoint)
    }

    /// Enables the endpoint, and returns its name.
    pub(crate) fn enable(&self) -> Result<Address> {
        // SAFETY: it is open and bound.
        check("fi_enable", unsafe { sys::fi_enable(self.fid.as_ptr()) })?;
        let mut name = [0; Address::MAX_LEN];
        let (room, mut len) = (name.as_mut_ptr().cast(), Address::MAX_LEN);
        // SAFETY: there is as much room as we say.
        let status = unsafe { sys::fi_getname(self.fid.as_fid(), room, &raw mut len) };
        let reason = "the endpoint's name is empty or too long";
        let too_long = RailError::new("fi_getname", sys::FI_ETOOSMALL as i32, reason);
        let name = name.get(..len).and_then(Address::new).ok_or(too_long)?;
        check("fi_getname", status).map(|()| name)
    }

    /// Sets a boolean option, and returns libfabric's status.
    pub(crate) fn set_option(&self, option: i32, value: bool) -> i32 {
        let (level, value) = (sys::FI_OPT_ENDPOINT as i32, ptr::from_ref(&value).cast());
        // SAFETY: the value is as long as we say.
        unsafe { sys::fi_setopt(self.fid.as_fid(), level, option, value, size_of::<bool>()) }
    }

    /// Reads an option, if the provider has it. `T` is an integer of the option's size.
    pub(crate) fn option<T: Default + Into<usize>>(&self, option: i32) -> Option<T> {
        let (mut value, mut len) = (T::default(), size_of::<T>());
        let (level, room) = (sys::FI_OPT_ENDPOINT as i32, (&raw mut value).cast());
        // SAFETY: there is as much room as we say, and any bytes make an integer.
        let status =
            unsafe { sys::fi_getopt(self.fid.as_fid(), level, option, room, &raw mut len) };
        (status == 0).then_some(value)
    }

    /// Drives the provider, without taking a completion.
    pub(crate) fn progress(&self) {
        self.queues.read(&mut []);
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // A poisoned lock's error holds the guard too.
        let _closing = self.close_lock.map(RwLock::read);
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.fid) };
    }
}
