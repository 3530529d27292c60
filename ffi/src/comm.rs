//! The objects behind NCCL's opaque pointers.

use multirail::gpu::GpuDirect;
use multirail::raw::{Engine, Peer, Receiver, Registration, Sender};
use multirail_nccl_abi::ResultCode;

use crate::fault::{self, Cause, Fault, Result};
use crate::pointers::{Exclusive, Kind};

/// One of no bytes needs no registration.
pub(crate) type MemoryHandle = Option<Registration>;

impl Kind for MemoryHandle {
    const TAG: [u8; 8] = *b"mrailmem";
    const NAME: &'static str = "the memory handle";
    const IS_COMM: bool = false;
    type Alignment = ();
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Send,
    Receive,
}

pub(crate) enum End {
    Send(Sender),
    Receive(Receiver),
}

impl End {
    pub(crate) fn engine(&self) -> &Engine {
        match self {
            Self::Send(sender) => sender.engine(),
            Self::Receive(receiver) => receiver.engine(),
        }
    }

    pub(crate) fn peer_private_data(&self) -> u32 {
        match self {
            Self::Send(sender) => sender.peer_private_data(),
            Self::Receive(receiver) => receiver.peer_private_data(),
        }
    }

    pub(crate) fn peer(&self) -> &Peer {
        match self {
            Self::Send(sender) => sender.peer(),
            Self::Receive(receiver) => receiver.peer(),
        }
    }

    #[inline(always)]
    pub(crate) fn sender(&mut self) -> Result<&mut Sender> {
        match self {
            Self::Send(sender) => Ok(sender),
            Self::Receive(_) => Err(Direction::Send.mismatch()),
        }
    }

    #[inline(always)]
    pub(crate) fn receiver(&mut self) -> Result<&mut Receiver> {
        match self {
            Self::Receive(receiver) => Ok(receiver),
            Self::Send(_) => Err(Direction::Receive.mismatch()),
        }
    }
}

impl Direction {
    /// The fault of passing the other direction's communicator.
    pub(crate) fn mismatch(self) -> Fault {
        Fault::from(Cause::Foreign(match self {
            Self::Send => "the send communicator",
            Self::Receive => "the receive communicator",
        }))
    }
}

/// Leaves the low bits of a connection's pointer free for a request's id.
#[repr(align(256))]
pub(crate) struct RoomForRequest;

/// One end of a connection.
pub(crate) struct Comm {
    pub(crate) data_path: Exclusive<DataPath>,
    /// For `regMr` and close, which must stay out of the data path's way.
    pub(crate) engine: Engine,
    pub(crate) direction: Direction,
    pub(crate) gpu: Option<GpuDirect>,
}

impl Kind for Comm {
    const TAG: [u8; 8] = *b"mrailcom";
    const NAME: &'static str = "the communicator";
    const IS_COMM: bool = true;
    type Alignment = RoomForRequest;
}

impl Comm {
    pub(crate) fn new(end: End, gpu: Option<GpuDirect>) -> Self {
        let direction = match end {
            End::Send(_) => Direction::Send,
            End::Receive(_) => Direction::Receive,
        };
        let engine = end.engine().clone();
        Self {
            data_path: Exclusive::new(DataPath {
                end,
                failure_logged: false,
                panicked: false,
            }),
            engine,
            direction,
            gpu,
        }
    }
}

pub(crate) struct DataPath {
    end: End,
    failure_logged: bool,
    panicked: bool,
}

impl DataPath {
    /// Makes a data call. The connection's failure is logged once, however often it is returned.
    #[inline(always)]
    pub(crate) fn call(
        &mut self,
        engine: &Engine,
        call: impl FnOnce(&mut End) -> Result,
    ) -> Result {
        if self.panicked {
            return Err(Fault::from(Cause::Known(ResultCode::INTERNAL_ERROR)));
        }
        fault::catch(|| call(&mut self.end)).map_err(|fault| self.note(engine, fault))
    }

    #[cold]
    fn note(&mut self, engine: &Engine, fault: Fault) -> Fault {
        if let Cause::Panic(_) = *fault.0 {
            // Completions may have been lost, and the engine's other connections would hang.
            self.panicked = true;
            _ = fault::catch(|| {
                engine.close();
                Ok(())
            });
        }
        let is_the_callers = fault.0.code() == ResultCode::INVALID_ARGUMENT;
        if is_the_callers {
            return fault;
        }
        if std::mem::replace(&mut self.failure_logged, true) {
            return Cause::Known(fault.0.code()).into();
        }
        match *fault.0 {
            Cause::Transfer(error) => Cause::of_connection(error, Some(self.end.peer())).into(),
            _ => fault,
        }
    }
}
