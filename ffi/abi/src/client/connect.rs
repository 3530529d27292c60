//! Making connections. Each step is a single call that does not wait.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use super::{Context, Error, GARBAGE_PTR, Opaque, RecvComm, Result, SendComm};
use crate::HANDLE_BYTES;

/// The address of a [`Listener`], to be sent to the peer. Plugins cast it to their own structs.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub [u8; HANDLE_BYTES]);

impl Context {
    /// Calls `listen`.
    pub fn listen(&self, device: c_int) -> Result<Listener> {
        let (mut handle, mut listener) = (Handle([0; HANDLE_BYTES]), GARBAGE_PTR);
        let _service = self.lock_service();
        // SAFETY: rules 1 and 2 hold, and the other pointers are to locals.
        unsafe {
            self.table().listen(
                self.as_ptr(),
                device,
                (&raw mut handle).cast(),
                &mut listener,
            )
        }?;
        if listener.is_null() || listener == GARBAGE_PTR {
            return Err(Error::BadOutput {
                call: "listen",
                output: "listener",
            });
        }
        Ok(Listener {
            context: self.clone(),
            raw: Opaque(listener),
            handle,
            closed: false,
        })
    }

    /// Prepares to connect to `handle`. Nothing is called before [`Connector::connect`].
    pub fn connector(&self, device: c_int, handle: Handle) -> Connector {
        Connector {
            context: self.clone(),
            device,
            handle: Some(Box::new(handle)),
        }
    }

    /// Makes both ends of a connection to `receiver`, which may be `self`, on this thread.
    pub fn connect_to(
        &self,
        receiver: &Self,
        device: c_int,
        timeout: Duration,
    ) -> Result<(SendComm, RecvComm)> {
        let start = Instant::now();
        let mut listener = receiver.listen(device)?;
        let mut connector = self.connector(device, listener.handle());
        let (mut send, mut recv) = (None, None);
        while start.elapsed() <= timeout {
            send = send.map_or_else(|| connector.connect(), |comm| Ok(Some(comm)))?;
            recv = recv.map_or_else(|| listener.accept(), |comm| Ok(Some(comm)))?;
            match (send, recv) {
                (Some(send), Some(recv)) => return listener.close().map(|()| (send, recv)),
                unfinished => (send, recv) = unfinished,
            }
        }
        Err(Error::ConnectTimeout(timeout))
    }
}

/// The receiving side of a connection that is being made.
#[derive(Debug)]
pub struct Listener {
    context: Context,
    raw: Opaque,
    handle: Handle,
    closed: bool,
}

impl Listener {
    /// What the peer needs in order to connect.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// Calls `accept` once. `None` means "not yet".
    pub fn accept(&mut self) -> Result<Option<RecvComm>> {
        let mut comm = null_mut();
        let _service = self.context.lock_service();
        // SAFETY: rules 1 and 2 hold, and the other pointer is to a local.
        unsafe { self.context.table().accept(self.raw.0, &mut comm) }?;
        Ok((!comm.is_null()).then(|| RecvComm::new(&self.context, comm)))
    }

    /// Calls `closeListen`.
    pub fn close(mut self) -> Result<()> {
        self.close_once()
    }

    /// The plugin's pointer, for calls through [`Table`](super::Table).
    pub fn as_ptr(&self) -> *mut c_void {
        self.raw.0
    }

    fn close_once(&mut self) -> Result<()> {
        if mem::replace(&mut self.closed, true) {
            return Ok(());
        }
        let _service = self.context.lock_service();
        // SAFETY: rules 1 and 2 hold, and the listener is not used again.
        unsafe { self.context.table().close_listen(self.raw.0) }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.close_once();
    }
}

/// The sending side of a connection that is being made. The ABI has no call to abandon one.
#[derive(Debug)]
pub struct Connector {
    context: Context,
    device: c_int,
    /// Plugins keep state in here, so it stays at one address until the connection is made.
    handle: Option<Box<Handle>>,
}

impl Connector {
    /// Calls `connect` once. `None` means "not yet".
    ///
    /// # Panics
    ///
    /// If an earlier call gave a connection or an error.
    pub fn connect(&mut self) -> Result<Option<SendComm>> {
        let mut handle = self.handle.take().expect("this connector has finished");
        let (context, mut comm) = (&self.context, null_mut());
        let _service = context.lock_service();
        // SAFETY: rules 1 and 2 hold, and the other pointers are to memory that this call owns.
        unsafe {
            context.table().connect(
                context.as_ptr(),
                self.device,
                (&raw mut *handle).cast(),
                &mut comm,
            )
        }?;
        if comm.is_null() {
            self.handle = Some(handle);
            return Ok(None);
        }
        Ok(Some(SendComm::new(context, comm)))
    }
}
