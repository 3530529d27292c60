//! Operations from a lane to itself, for device memory, which only the NIC may touch.
//!
//! In each, `loopback` leads to this lane's own endpoints.

use super::{Kind, Lane, Purpose, local};
use crate::platform::Platform;
use crate::rail::{Local, Post, Rail, Region, Token};
use crate::rdma::Error;
use crate::rdma::memory::Span;
use crate::rdma::packet::Packet;
use crate::rdma::route::Route;
use crate::rdma::wire::{ConnectionId, EAGER_HEADER_BYTES};
use crate::sync::FallibleArc;

impl<P: Platform> Lane<P> {
    /// Reads `span` into `packet`.
    pub(in crate::rdma) fn read_back(
        &mut self,
        loopback: &FallibleArc<Route<P>>,
        span: &Span<P>,
        packet: &mut Option<Packet<P>>,
        purpose: Purpose,
    ) -> Result<Post, Error> {
        let (Some(token), Some(buffer)) = (self.token_for(loopback), &*packet) else {
            return Ok(Post::Refused);
        };
        let (from, buffer) = (
            loopback.stable(self.index),
            local::<P>(buffer, self.index, span.len() as usize),
        );
        let source = span.regions()[self.index].remote(span.start());
        // SAFETY: rules 1 to 3.
        let post = unsafe { self.rail.post_read(from, buffer, source, token) }
            .map_err(Error::on_rail(self.index))?;
        if post == Post::Accepted {
            let hold = span.hold(&mut self.custody);
            let operation = self.begin(token, purpose, loopback);
            (operation.packet, operation.hold) = (packet.take(), Some(hold));
        }
        Ok(post)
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
        let to = (loopback.landing(self.index)).unwrap_or(loopback.stable(self.index));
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

    /// Lets go of the target of the copy that has `token`. A fence has stopped it.
    pub(in crate::rdma) fn release_target(&mut self, token: Token) {
        (self.custody).release(self.operations[usize::from(token.0)].hold.take());
    }

    /// Whether a [copy](Self::copy_out) into a buffer of `connection` is in flight.
    pub(in crate::rdma) fn is_copying_for(&self, connection: ConnectionId) -> bool {
        self.operations[..self.routed_tokens]
            .iter()
            .map(|operation| &operation.purpose)
            .any(|purpose| purpose.kind == Kind::Copy && purpose.connection == connection)
    }
}
