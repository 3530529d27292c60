//! Puts the protocols together, as they know nothing of each other.

use core::borrow::{Borrow, BorrowMut};

use crate::base::{Error, RequestId, Result};
use crate::conn::Conn;
use crate::conn::role::{Context, Role};
use crate::mr::MrState;
use crate::path::SharedRoute;
use crate::platform::Platform;
use crate::protocol::{rma, write};
use crate::stats::Wait;
use crate::wire::{Encoder, Message, Routing};

pub(super) type Cx<'a, P> = Context<'a, P, Protocols<P>>;
pub(super) type DynRole<P> = dyn Role<P, Protocols<P>>;

/// What each protocol shares among an engine's connections.
pub(super) struct Protocols<P: Platform> {
    pub(super) write: write::Shared<P>,
    pub(super) rma: rma::Shared<P>,
}

macro_rules! parts {
    ($($protocol:ident),*) => {$(
        impl<P: Platform> Borrow<$protocol::Shared<P>> for Protocols<P> {
            fn borrow(&self) -> &$protocol::Shared<P> {
                &self.$protocol
            }
        }

        impl<P: Platform> BorrowMut<$protocol::Shared<P>> for Protocols<P> {
            fn borrow_mut(&mut self) -> &mut $protocol::Shared<P> {
                &mut self.$protocol
            }
        }
    )*};
}

parts!(write, rma);

/// A sender under RDMA. Its writes and reads of exported buffers are an initiator's, which has no credit
/// and so needs no target.
pub(crate) struct WriteSender<P: Platform> {
    pub(super) sends: write::Sender<P>,
    pub(super) one_sided: rma::Initiator,
}

impl<P: Platform> WriteSender<P> {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            sends: write::Sender::new()?,
            one_sided: rma::Initiator::default(),
        })
    }

    fn both(&self) -> [&DynRole<P>; 2] {
        [&self.sends, &self.one_sided]
    }
}

impl<P: Platform> Role<P, Protocols<P>> for WriteSender<P> {
    fn is_idle(&self) -> bool {
        self.both().iter().all(|it| it.is_idle())
    }

    fn receives_done(&self, conn: &Conn<P>) -> u64 {
        DynRole::receives_done(&self.sends, conn)
    }

    fn uses(&self, cx: &Cx<'_, P>, mr: &MrState<P>) -> bool {
        self.both().iter().any(|it| it.uses(cx, mr))
    }

    fn oldest_wait(&self, cx: &Cx<'_, P>) -> Option<Wait> {
        self.both().iter().find_map(|it| it.oldest_wait(cx))
    }

    fn post_pending(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        let is_idle = DynRole::<P>::is_idle(&self.one_sided);
        Ok(self.sends.post_pending(cx)? & (is_idle || self.one_sided.post_pending(cx)?))
    }

    fn poll_memory(&mut self, cx: &mut Cx<'_, P>) {
        self.sends.poll_memory(cx);
    }

    fn on_scan(&mut self, cx: &mut Cx<'_, P>) {
        self.sends.on_scan(cx);
        self.one_sided.on_scan(cx);
    }

    fn discard(&mut self, cx: &mut Cx<'_, P>) {
        self.sends.discard(cx);
        self.one_sided.discard(cx);
    }

    fn on_message(&mut self, cx: &mut Cx<'_, P>, message: Message<'_>) -> Result<bool> {
        self.sends.on_message(cx, message)
    }

    fn on_remote_closed(&mut self, cx: &mut Cx<'_, P>, trailer: &[u8]) -> Result {
        self.sends.on_remote_closed(cx, trailer)
    }

    fn before_close(&mut self, cx: &mut Cx<'_, P>) {
        self.one_sided.before_close(cx);
    }

    fn write_close_trailer(&self, encoder: &mut Encoder<'_>) {
        DynRole::write_close_trailer(&self.sends, encoder);
    }

    fn on_routing(
        &mut self,
        cx: &mut Cx<'_, P>,
        routing: &Routing,
        route: SharedRoute<P>,
    ) -> Result {
        self.sends.on_routing(cx, routing, route)?;
        self.one_sided.on_rerouted(&mut cx.part(), routing);
        Ok(())
    }

    fn on_delivered(&mut self, cx: &mut Cx<'_, P>, rail: usize, request: RequestId) {
        self.sends.on_delivered(cx, rail, request);
    }

    fn was_received(&self, conn: &Conn<P>, request: RequestId) -> bool {
        DynRole::was_received(&self.sends, conn, request)
    }

    fn write_error(&self) -> Option<Error> {
        self.both().iter().find_map(|it| it.write_error())
    }
}
