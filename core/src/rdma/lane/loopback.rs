//! Operations from a lane to itself, for device memory, which only the NIC may touch.
//!
//! In each, `loopback` leads to this lane's own stable endpoint.

use super::{Lane, Purpose, local};
use crate::platform::Platform;
use crate::rail::{Local, Post, Rail, Region};
use crate::rdma::Error;
use crate::rdma::memory::Span;
use crate::rdma::packet::Packet;
use crate::rdma::route::Route;
use crate::rdma::wire::EAGER_HEADER_BYTES;
use crate::sync::FallibleArc;

impl<P: Platform> Lane<P> {
    /// Reads `len` bytes of `span`, from `offset`, into `packet`.
    pub(in crate::rdma) fn read_back(
        &mut self,
        loopback: &FallibleArc<Route<P>>,
        (span, offset, len): (&Span<P>, u32, u32),
        packet: &mut Option<Packet<P>>,
        purpose: Purpose,
    ) -> Result<Post, Error> {
        let source = span.regions()[self.index].remote(span.address_of(offset, len));
        let from = loopback.stable(self.index);
        let token = self.read_into_packet(loopback, (from, source, len), packet, purpose)?;
        if let Some(token) = token {
            self.operations[usize::from(token.0)].hold = Some(span.hold(&mut self.custody));
        }
        Ok(token.map_or(Post::Refused, |_| Post::Accepted))
    }

    /// Writes `purpose.len` bytes of the eager message in `packet` to the start of `span`.
    ///
    /// Not a read, because only writes can be granted the order that LL128 needs.
    pub(in crate::rdma) fn copy_out(
        &mut self,
        loopback: &FallibleArc<Route<P>>,
        packet: &mut Option<Packet<P>>,
        span: &Span<P>,
        purpose: Purpose,
    ) -> Result<Post, Error> {
        let (Some(token), Some(message)) = (self.token_for(loopback), &*packet) else {
            return Ok(Post::Refused);
        };
        let len = purpose.len as usize;
        let whole = local::<P>(message, self.index, EAGER_HEADER_BYTES + len);
        let payload = Local {
            address: whole.address + EAGER_HEADER_BYTES,
            len,
            ..whole
        };
        let to = loopback.stable(self.index);
        let target = span.regions()[self.index].remote(span.address_of(0, purpose.len));
        // SAFETY: rules 1 to 3. The target lies in the span, which the user leaves alone.
        let post = unsafe { self.rail.post_write(to, payload, target, None, token) }
            .map_err(Error::on_rail(self.index))?;
        if post == Post::Accepted {
            let hold = span.hold(&mut self.custody);
            let operation = self.begin(token, purpose, loopback);
            (operation.packet, operation.hold) = (packet.take(), Some(hold));
        }
        Ok(post)
    }
}
