//! Batches.

use multirail::transfer::{Batch, RemoteRegion};

use crate::pointers::{Bytes, Out, cleared, items, required};
use crate::region::Region;
use crate::status::{Status, free, guard};
use crate::wakeup::duration;

#[unsafe(no_mangle)]
extern "C" fn multirail_batch_new(batch: Out<'_, Option<Box<Batch>>>) -> Status {
    guard(|| {
        *cleared(batch, "batch")? = Some(Box::default());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_batch_range(
    batch: Option<&mut Batch>,
    local: Option<&Region>,
    local_offset: usize,
    remote: Option<&RemoteRegion>,
    remote_offset: usize,
    len: usize,
) -> Status {
    guard(|| {
        let (local, remote) = (required(local, "local")?, required(remote, "remote")?);
        required(batch, "batch")?.range(&local.inner, local_offset, remote, remote_offset, len)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn multirail_batch_pages(
    batch: Option<&mut Batch>,
    local: Option<&Region>,
    local_pages: *const usize,
    remote: Option<&RemoteRegion>,
    remote_pages: *const usize,
    count: usize,
) -> Status {
    guard(|| {
        let (local, remote) = (required(local, "local")?, required(remote, "remote")?);
        // SAFETY: rule 2.
        let (ours, theirs) = unsafe {
            (
                items(local_pages, count, "local_pages")?,
                items(remote_pages, count, "remote_pages")?,
            )
        };
        required(batch, "batch")?.pages(&local.inner, ours, remote, theirs)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn multirail_batch_notify(batch: Option<&mut Batch>, bytes: Bytes) -> Status {
    guard(|| {
        // SAFETY: rule 2.
        required(batch, "batch")?.notify(unsafe { bytes.get("bytes") }?)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_batch_signal(
    batch: Option<&mut Batch>,
    remote: Option<&RemoteRegion>,
    offset: usize,
    add: u64,
) -> Status {
    guard(|| {
        required(batch, "batch")?.signal(required(remote, "remote")?, offset, add)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_batch_timeout(batch: Option<&mut Batch>, timeout_ms: u32) -> Status {
    guard(|| {
        required(batch, "batch")?.timeout(duration(timeout_ms));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_batch_free(batch: Option<Box<Batch>>) {
    free(batch);
}
