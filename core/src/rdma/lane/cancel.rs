//! Stops transmits that hold the user's memory. A rail can cancel only all its writes and reads at once.

use super::{Casualty, Kind, Lane, Operation};
use crate::platform::Platform;
use crate::rail::{Rail, Token};
use crate::rdma::Error;
use crate::rdma::pinned::Pinned;
use crate::rdma::wire::ConnectionId;

/// What an abort must free of transmits.
pub(in crate::rdma) enum Target<'a, P: Platform> {
    Registration(&'a Pinned<P>),
    Connection(ConnectionId),
}

impl<P: Platform> Clone for Target<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Platform> Copy for Target<'_, P> {}

impl<P: Platform> Lane<P> {
    /// The kind of each transmit in flight that holds memory of `target`.
    pub(in crate::rdma) fn holders(&self, target: Target<'_, P>) -> impl Iterator<Item = Kind> {
        let holds = move |operation: &&Operation<P>| {
            operation.hold.as_ref().is_some_and(|hold| match target {
                Target::Registration(pinned) => hold.is_on(pinned),
                Target::Connection(id) => operation.purpose.connection == id,
            })
        };
        let transmits = self.operations.get(self.probes..self.routed_tokens);
        (transmits.unwrap_or_default().iter().filter(holds)).map(|it| it.purpose.kind)
    }

    /// Stops every write and read in flight. Each then ends as it is polled, or else is
    /// [taken](Self::take_cancelled).
    pub(in crate::rdma) fn cancel_rma(&mut self) -> Result<(), Error> {
        (self.rail.cancel_rma()).map_err(Error::on_rail(self.index))?;
        for operation in &mut self.operations[..self.routed_tokens] {
            operation.is_cancelled = operation.purpose.is_rma();
        }
        Ok(())
    }

    /// The tokens among which are all that were cancelled.
    pub(in crate::rdma) fn cancelled_tokens(&self) -> impl Iterator<Item = Token> + use<P> {
        (0..self.routed_tokens as u16).map(Token)
    }

    /// Ends the operation that has `token`, if it was cancelled. A poll must have found nothing since.
    pub(in crate::rdma) fn take_cancelled(&mut self, token: Token) -> Option<Casualty<P>> {
        self.is_cancelled(token).then(|| self.casualty(token))
    }

    pub(super) fn is_cancelled(&self, token: Token) -> bool {
        let operation = self.operations.get(usize::from(token.0));
        operation.is_some_and(|it| it.is_cancelled && it.purpose.kind != Kind::None)
    }
}
