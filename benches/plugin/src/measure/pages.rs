//! Lists of pages.

use anyhow::Result;

use super::percent_of_links;
use super::timing::{cpu, least_seconds_each, median_of, seconds, wall};
use crate::bare::{BareWrites, Completion};
use crate::pages::{LISTED, Pages};

const CPU_PAGE_BYTES: usize = 16 << 10;
/// A batch of lists has this many bytes, which take the links about 10 ms.
const BATCH_BYTES: usize = 512 << 20;
/// The lists in a batch whose CPU time is taken on the simulator, which is a millisecond or two.
pub(crate) const CPU_BATCH: usize = 32;
const CPU_TURNS: usize = 31;

/// The share of the summed bandwidth of `links` that the lists get.
pub(crate) fn percent(page_bytes: usize, links: [u32; 4]) -> Result<f64> {
    let (pages, list_bytes) = (Pages::new(page_bytes)?, LISTED * page_bytes);
    let time = least_seconds_each(wall, BATCH_BYTES / list_bytes, |count| pages.write(count))?;
    Ok(percent_of_links(links, list_bytes, time))
}

/// The CPU time for each page, at both ends.
pub(crate) fn cpu_ns() -> Result<f64> {
    let pages = Pages::new(CPU_PAGE_BYTES)?;
    let batch = median_of(CPU_TURNS, || seconds(cpu, || pages.write(CPU_BATCH)))?;
    Ok(batch / (CPU_BATCH * LISTED) as f64 * 1e9)
}

/// That time over the time of bare writes, in batches of so many `lists`. The two take turns, as a host's speed can change.
pub(crate) fn cost_over_bare_writes(lists: usize, completion: Completion) -> Result<f64> {
    let pages = Pages::new(CPU_PAGE_BYTES)?;
    let mut bare = BareWrites::new(CPU_PAGE_BYTES, completion)?;
    median_of(CPU_TURNS, || {
        Ok(seconds(cpu, || pages.write(lists))? / seconds(cpu, || bare.write(lists))?)
    })
}
