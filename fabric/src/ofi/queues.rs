//! The objects that the endpoints of one rail are bound to.

use std::sync::Arc;

use super::address_vector::AddressVector;
use super::completion_queue::CompletionQueue;
use super::domain::Domain;
use super::event_queue::EventQueue;
use crate::error::Result;

/// A rail's two queues and its address vector. It is their only owner, and closes them before
/// their domain.
#[derive(Debug)]
pub(crate) struct Queues {
    pub(crate) completions: CompletionQueue,
    pub(crate) events: EventQueue,
    pub(crate) addresses: AddressVector,
    pub(super) domain: Arc<Domain>,
}

impl Queues {
    /// A good depth for the completion queue.
    pub(crate) const DEFAULT_DEPTH: usize = 12288;

    pub(crate) fn open(domain: &Arc<Domain>, depth: usize) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            completions: CompletionQueue::open(domain, depth)?,
            events: EventQueue::open(domain)?,
            addresses: AddressVector::open(domain)?,
            domain: Arc::clone(domain),
        }))
    }
}
