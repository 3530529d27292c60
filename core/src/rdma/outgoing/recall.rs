//! Returns the buffers of receives that their owner has [recalled](crate::rdma::Receiver::recall).
//!
//! A recalled receive stays until it is in the way. If it went back at once, an owner who keeps
//! posting and recalling might never meet a send.

use super::{Offered, Outgoing};
use crate::platform::Platform;
use crate::rdma::io::Io;
use crate::rdma::link::Link;
use crate::rdma::wire::{Landed, Recall};
use crate::rdma::{Error, Sizes};

impl<P: Platform> Outgoing<P> {
    pub(in crate::rdma) fn on_recall(&mut self, link: &mut Link<P>, recall: Recall) {
        self.recalled = self.recalled.max(recall.before.get());
        link.needs_visit = true;
    }

    /// Whether the current receive, once it has come, is a recalled one.
    #[inline(always)]
    pub(super) fn is_recalled(&self) -> bool {
        self.matched < self.recalled
    }

    /// Returns the recalled receives that would cut `offered` or hold it up, and those that a send
    /// has already met or passed. Returns false if the rail has refused a notice.
    #[cold]
    pub(super) fn return_recalled(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        offered: Option<&Offered<'_, P>>,
    ) -> Result<bool, Error> {
        while let Some(current) = self
            .current
            .as_mut()
            .filter(|_| self.matched < self.recalled)
        {
            let fits = |offered: &Offered<'_, P>| {
                (current.find(offered.tag)).is_some_and(|(_, offer)| !offered.overflows(offer))
            };
            if current.is_untouched() && self.unmatched.is_empty() && offered.is_none_or(fits) {
                break;
            }
            let buffer = current.first_free();
            let returned = Landed {
                number: self.matched.into(),
                buffer: buffer as u8,
                size: Sizes::RETURNED.into(),
            };
            if link.peer_finished.is_none() && !link.notify(io, &returned)? {
                return Ok(false);
            }
            self.use_up(link, io, buffer);
        }
        Ok(true)
    }
}
