//! Event queues, which take the errors that belong to no operation of the client's (point 15).

use std::collections::VecDeque;

use libfabric_sys::bindgen as sys;

use super::{Device, Id, Result, ensure};
use crate::rules::{Status, broken};

#[derive(Debug)]
pub(super) struct Events {
    /// The fabric object that it was opened from.
    pub(super) parent: Id,
    errors: VecDeque<Status>,
}

impl Device {
    pub(crate) fn open_events(&mut self, parent: Id) -> Id {
        let errors = VecDeque::new();
        self.events.insert(Events { parent, errors })
    }

    pub(crate) fn close_events(&mut self, events: Id) -> Result<()> {
        let is_bound = (self.endpoints.iter()).any(|(_, it)| it.events == Some(events));
        ensure(!is_bound, sys::FI_EBUSY)?;
        self.events.remove(events);
        Ok(())
    }

    pub(crate) fn has_event(&self, events: Id) -> bool {
        !self.events[events].errors.is_empty()
    }

    pub(crate) fn take_event(&mut self, events: Id) -> Option<Status> {
        self.events[events].errors.pop_front()
    }

    pub(super) fn report_internal(&mut self, endpoint: Id, status: Status) {
        self.check_strict(status);
        let Some(events) = self.endpoints[endpoint].events else {
            let words = status.rule().1.to_string_lossy();
            broken(
                15,
                format!("with no event queue bound, EFA aborts because {words}"),
            );
        };
        self.events[events].errors.push_back(status);
    }
}
