//! Regions, and the counters in them.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::task::Wake;

use multirail::{Request, transfer};

use crate::agent::Agent;
use crate::pointers::{Bytes, Out, cleared, required};
use crate::status::{Failure, Result, Status, free, guard};
use crate::wakeup::{Wakeup, duration, lock};

pub(crate) struct Region {
    pub(crate) inner: transfer::Region,
    descriptor: Vec<u8>,
    wakeup: Arc<Wakeup>,
    /// By the counter's offset.
    watches: Mutex<HashMap<usize, Watch>>,
}

/// Waits for a counter to pass `seen`, so that one request serves every value that the caller waits for.
#[derive(Default)]
struct Watch {
    seen: u64,
    request: Option<Request<u64>>,
}

impl Region {
    fn test_counter(&self, offset: usize, at_least: u64) -> Result {
        let mut value = self.inner.counter(offset)?;
        while value < at_least {
            let mut watches = lock(&self.watches);
            let watch = watches.entry(offset).or_default();
            if watch.seen != value && watch.request.take().is_some() {
                // The change may be what an earlier test was waiting for.
                self.wakeup.wake_by_ref();
            }
            watch.seen = value;
            let start = || self.inner.counter_reaches(offset, value + 1);
            value = self.wakeup.test(&mut watch.request, start)?;
            self.wakeup.wake_by_ref();
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn multirail_region_register(
    agent: Option<&Agent>,
    start: *mut c_void,
    len: usize,
    page_bytes: usize,
    region: Out<'_, Option<Box<Region>>>,
) -> Status {
    guard(|| {
        let region = cleared(region, "region")?;
        let agent = required(agent, "agent")?;
        let start = required(Some(start).filter(|it| !it.is_null()), "start")?;
        // SAFETY: the header has the caller keep the memory until it has freed the region.
        let inner = unsafe {
            agent
                .inner
                .register_raw(start.expose_provenance(), len, page_bytes, ())
        }?;
        *region = Some(Box::new(Region {
            descriptor: inner.descriptor(),
            inner,
            wakeup: Arc::clone(&agent.wakeup),
            watches: Mutex::default(),
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_region_descriptor(
    region: Option<&Region>,
    descriptor: Out<'_, Bytes>,
) -> Status {
    guard(|| {
        let descriptor = cleared(descriptor, "descriptor")?;
        *descriptor = required(region, "region")?.descriptor[..].into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_region_free(region: Option<Box<Region>>) {
    free(region);
}

#[unsafe(no_mangle)]
extern "C" fn multirail_counter_value(
    region: Option<&Region>,
    offset: usize,
    value: Out<'_, u64>,
) -> Status {
    guard(|| {
        let value = cleared(value, "value")?;
        *value = required(region, "region")?.inner.counter(offset)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_counter_test(
    region: Option<&Region>,
    offset: usize,
    at_least: u64,
) -> Status {
    guard(|| required(region, "region")?.test_counter(offset, at_least))
}

#[unsafe(no_mangle)]
extern "C" fn multirail_counter_wait(
    region: Option<&Region>,
    offset: usize,
    at_least: u64,
    limit_ms: u32,
) -> Status {
    guard(|| {
        let region = &required(region, "region")?.inner;
        let mut request = region.counter_reaches(offset, at_least);
        request
            .wait_for(duration(limit_ms))?
            .ok_or(Failure::Pending)?;
        Ok(())
    })
}
