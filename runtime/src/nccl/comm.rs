//! A send or receive communicator, as NCCL's data calls use it.

use std::mem;

use super::failure::{Cause, Code, Failure, Result, catch_panic};
use crate::gpu::GpuDirect;
use crate::raw::{Engine, Peer, Receiver, RequestId, Sender, Slice};

pub(super) enum Connection {
    Send(Sender),
    Receive(Receiver),
}

impl Connection {
    pub(super) fn engine(&self) -> &Engine {
        match self {
            Self::Send(sender) => sender.engine(),
            Self::Receive(receiver) => receiver.engine(),
        }
    }

    pub(super) fn peer(&self) -> &Peer {
        match self {
            Self::Send(sender) => sender.peer(),
            Self::Receive(receiver) => receiver.peer(),
        }
    }
}

/// One end of a connection.
pub struct Comm {
    connection: Connection,
    gpu: Option<GpuDirect>,
    forbids_ll: bool,
    has_logged_failure: bool,
    has_panicked: bool,
}

impl Comm {
    pub(super) fn new(connection: Connection, gpu: Option<GpuDirect>, forbids_ll: bool) -> Self {
        Self {
            connection,
            gpu,
            forbids_ll,
            has_logged_failure: false,
            has_panicked: false,
        }
    }

    /// The engine with which its memory must be registered.
    pub fn engine(&self) -> &Engine {
        self.connection.engine()
    }

    /// Makes a data call. The connection's failure is logged once, however often it is returned.
    #[inline(always)]
    pub fn call(&mut self, call: impl FnOnce(&mut Self) -> Result) -> Result {
        if self.has_panicked {
            return Err(Self::earlier_panic());
        }
        catch_panic(|| call(self)).map_err(|failure| self.on_failure(failure))
    }

    /// The sender, if this is a send communicator.
    #[inline(always)]
    pub fn sender(&mut self) -> Result<&mut Sender> {
        match &mut self.connection {
            Connection::Send(sender) => Ok(sender),
            Connection::Receive(_) => Err(Failure::foreign("the send communicator")),
        }
    }

    /// The receiver, if this is a receive communicator.
    #[inline(always)]
    pub fn receiver(&mut self) -> Result<&mut Receiver> {
        match &mut self.connection {
            Connection::Receive(receiver) => Ok(receiver),
            Connection::Send(_) => Err(Failure::foreign("the receive communicator")),
        }
    }

    /// Fails unless a receive of LL or LL128 is safe, or is what the user has asked for.
    #[inline(always)]
    pub fn check_ll(&self) -> Result {
        match self.forbids_ll {
            true => Err(Self::unsafe_ll()),
            false => Ok(()),
        }
    }

    /// Makes what was received into `slice` visible to the GPU. Returns no request if it is visible
    /// already.
    #[inline(always)]
    pub fn flush(&mut self, slice: Slice<'_>) -> Result<Option<RequestId>> {
        let request = self.receiver()?.flush(slice)?;
        if let Some(gpu) = &self.gpu
            && !slice.is_empty()
        {
            gpu.flush_by_cuda()?;
        }
        Ok(request)
    }

    /// Returns whether `request` is done. If it is, `set_size` gets each buffer's index and size.
    #[inline(always)]
    pub fn test(&mut self, request: RequestId, set_size: impl Fn(usize, usize)) -> Result<bool> {
        match &mut self.connection {
            Connection::Send(sender) => {
                let Some(size) = sender.test(request)? else {
                    return Ok(false);
                };
                set_size(0, size);
            }
            Connection::Receive(receiver) => {
                let Some(sizes) = receiver.test(request)? else {
                    return Ok(false);
                };
                for (index, &size) in sizes.iter().enumerate() {
                    set_size(index, size as usize);
                }
            }
        }
        Ok(true)
    }

    #[cold]
    fn unsafe_ll() -> Failure {
        let text = "NCCL has chosen LL or LL128, whose results can be wrong on this fabric. Set \
                    NCCL_PROTO=simple on every rank. If it is set, a tuner has overruled it: unset \
                    NCCL_TUNER_PLUGIN";
        Cause::Usage(text.into()).into()
    }

    #[cold]
    fn earlier_panic() -> Failure {
        Cause::Logged(Code::InternalError).into()
    }

    #[cold]
    fn on_failure(&mut self, failure: Failure) -> Failure {
        if let Cause::Panic(_) = *failure.0 {
            // Completions may have been lost, so the engine's other connections would hang.
            self.has_panicked = true;
            _ = catch_panic(|| {
                self.engine().close();
                Ok(())
            });
        }
        // A bad argument leaves the connection working.
        if failure.code() == Code::InvalidArgument {
            return failure;
        }
        if mem::replace(&mut self.has_logged_failure, true) {
            return Cause::Logged(failure.code()).into();
        }
        match *failure.0 {
            Cause::Transfer(error) => Failure::of_connection(error, Some(self.connection.peer())),
            _ => failure,
        }
    }
}
