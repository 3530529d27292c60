//! Agents, and the notifications that come to them.

use std::ffi::{CString, c_char, c_int};
use std::sync::{Arc, Mutex};

use multirail::{Request, transfer};

use crate::pointers::{Bytes, Out, cleared, required, text};
use crate::runtime::Runtime;
use crate::status::{Failure, Status, free, guard};
use crate::wakeup::{Wakeup, duration, lock};

pub(crate) struct Agent {
    pub(crate) inner: transfer::Agent,
    pub(crate) wakeup: Arc<Wakeup>,
    address: Vec<u8>,
    next_notification: Mutex<Option<Request<transfer::Notification>>>,
}

struct Notification {
    inner: transfer::Notification,
    sender: CString,
    address: Vec<u8>,
}

impl Notification {
    fn new(inner: transfer::Notification) -> Box<Self> {
        // A peer in another language may have any character in its name.
        let sender = CString::new(inner.sender().replace('\0', "\u{fffd}"));
        Box::new(Self {
            sender: sender.unwrap_or_default(),
            address: inner.address(),
            inner,
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn multirail_agent_open(
    runtime: Option<&Runtime>,
    device: usize,
    name: *const c_char,
    agent: Out<'_, Option<Box<Agent>>>,
) -> Status {
    guard(|| {
        let agent = cleared(agent, "agent")?;
        // SAFETY: rule 2.
        let name = unsafe { text(name, "name") }?;
        let inner = required(runtime, "runtime")?.inner.agent(device, name)?;
        let wakeup = Wakeup::new().map_err(|cause| {
            let message = format!("cannot make the descriptor to poll: {cause}");
            Failure::Error(Status::ErrorSystem, message)
        })?;
        *agent = Some(Box::new(Agent {
            address: inner.address(),
            inner,
            wakeup,
            next_notification: Mutex::default(),
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_agent_address(agent: Option<&Agent>, address: Out<'_, Bytes>) -> Status {
    guard(|| {
        let address = cleared(address, "address")?;
        *address = required(agent, "agent")?.address[..].into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_agent_fd(agent: Option<&Agent>, fd: Out<'_, c_int>) -> Status {
    guard(|| {
        let fd = required(fd, "fd")?.write(-1);
        *fd = required(agent, "agent")?.wakeup.descriptor();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_agent_clear_fd(agent: Option<&Agent>) -> Status {
    guard(|| {
        required(agent, "agent")?.wakeup.clear();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_agent_free(agent: Option<Box<Agent>>) {
    free(agent);
}

#[unsafe(no_mangle)]
extern "C" fn multirail_notification_test(
    agent: Option<&Agent>,
    notification: Out<'_, Option<Box<Notification>>>,
) -> Status {
    guard(|| {
        let notification = cleared(notification, "notification")?;
        let agent = required(agent, "agent")?;
        let slot = &mut lock(&agent.next_notification);
        let next = agent.wakeup.test(slot, || agent.inner.notification())?;
        *notification = Some(Notification::new(next));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_notification_wait(
    agent: Option<&Agent>,
    limit_ms: u32,
    notification: Out<'_, Option<Box<Notification>>>,
) -> Status {
    guard(|| {
        let notification = cleared(notification, "notification")?;
        let mut request = required(agent, "agent")?.inner.notification();
        let next = request
            .wait_for(duration(limit_ms))?
            .ok_or(Failure::Pending)?;
        *notification = Some(Notification::new(next));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_notification_bytes(
    notification: Option<&Notification>,
    bytes: Out<'_, Bytes>,
) -> Status {
    guard(|| {
        let bytes = cleared(bytes, "bytes")?;
        *bytes = required(notification, "notification")?.inner.bytes().into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_notification_sender(
    notification: Option<&Notification>,
    name: Out<'_, *const c_char>,
) -> Status {
    guard(|| {
        let name = cleared(name, "name")?;
        *name = required(notification, "notification")?.sender.as_ptr();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_notification_address(
    notification: Option<&Notification>,
    address: Out<'_, Bytes>,
) -> Status {
    guard(|| {
        let address = cleared(address, "address")?;
        *address = required(notification, "notification")?.address[..].into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_notification_free(notification: Option<Box<Notification>>) {
    free(notification);
}
