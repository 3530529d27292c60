//! GPU memory, which has one content for NICs and an older one for the GPU.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use rangemap::{RangeMap, RangeSet};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Failure, Ordinal, Result, arena};
use crate::memory::page_bytes;
use crate::rules::broken;

/// CUDA packs allocations below this size together, so they need not start a page.
const SMALL_BYTES: usize = 1 << 20;
const SMALL_ALIGNMENT: usize = 512;
/// How long a write takes to show by itself, once its NIC cannot be flushed.
const SETTLING_TIME: Duration = Duration::from_micros(500);

#[derive(Debug, Default)]
pub(crate) struct Memory {
    /// By the address of their first page.
    allocations: BTreeMap<usize, Allocation>,
    taken: RangeSet<usize>,
    /// Numbers allocations and the NICs' writes.
    serial: u64,
    /// By NIC, the last of its writes that need no flush, but only time.
    settling: BTreeMap<usize, u64>,
}

#[derive(Debug)]
struct Allocation {
    pin: Pin,
    /// The addresses that the client asked for, among those of the pages.
    asked: Range<usize>,
    landed: Vec<u8>,
    visible: Vec<u8>,
    /// The offsets at which the two differ.
    hidden: RangeMap<usize, HiddenWrite>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct HiddenWrite {
    nic: usize,
    serial: u64,
    time: Instant,
}

/// Names one allocation, and not a later one at its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct Pin {
    pub(crate) device: Ordinal,
    first_page: usize,
    serial: u64,
}

/// What a self read will have made visible: one NIC's earlier writes to one GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flush {
    device: Ordinal,
    nic: usize,
    serial: u64,
}

impl Allocation {
    fn offsets(&self, address: usize, len: usize) -> Range<usize> {
        let start = address - self.pin.first_page;
        start..start + len
    }

    fn reveal(&mut self, is_flushed: impl Fn(&HiddenWrite) -> bool) {
        let flushed = self.hidden.iter().filter(|(_, write)| is_flushed(write));
        for offsets in flushed.map(|(it, _)| it.clone()).collect::<Vec<_>>() {
            self.visible[offsets.clone()].copy_from_slice(&self.landed[offsets.clone()]);
            self.hidden.remove(offsets);
        }
    }
}

/// As the driver sees it.
impl Memory {
    /// Takes the lowest free addresses, so that those just freed come back at once.
    pub(super) fn allocate(&mut self, device: Ordinal, len: usize) -> Result<usize> {
        let arena = arena::addresses().filter(|arena| len <= arena.len());
        let arena = arena.ok_or(Failure::OutOfMemory)?;
        let slack = usize::from(len < SMALL_BYTES) * SMALL_ALIGNMENT;
        let pages_len = (slack + len).next_multiple_of(page_bytes());
        let gap = self.taken.gaps(&arena).find(|gap| gap.len() >= pages_len);
        let first_page = gap.ok_or(Failure::OutOfMemory)?.start;
        self.taken.insert(first_page..first_page + pages_len);
        self.serial += 1;
        let address = first_page + slack;
        let allocation = Allocation {
            pin: Pin {
                device,
                first_page,
                serial: self.serial,
            },
            asked: address..address + len,
            landed: vec![0; pages_len],
            visible: vec![0; pages_len],
            hidden: RangeMap::new(),
        };
        self.allocations.insert(first_page, allocation);
        Ok(address)
    }

    pub(super) fn free(&mut self, address: usize) -> Result<()> {
        let freed = self.free_where(|allocation| allocation.asked.start == address);
        (freed > 0).then_some(()).ok_or(Failure::InvalidValue)
    }

    pub(super) fn free_all(&mut self, device: Ordinal) {
        self.free_where(|allocation| allocation.pin.device == device);
    }

    fn free_where(&mut self, is_freed: impl Fn(&Allocation) -> bool) -> usize {
        let freed = self.allocations.extract_if(.., |_, it| is_freed(it));
        (freed.map(|(start, it)| self.taken.remove(start..start + it.landed.len()))).count()
    }

    fn holding(&mut self, address: usize, len: usize) -> Result<&mut Allocation> {
        let nearest = self.allocations.range_mut(..=address).next_back();
        (nearest.map(|(_, allocation)| allocation))
            .filter(|it| it.asked.contains(&address) && len <= it.asked.end - address)
            .ok_or(Failure::InvalidValue)
    }

    pub(super) fn owner(&mut self, address: usize) -> Result<Ordinal> {
        Ok(self.holding(address, 1)?.pin.device)
    }

    pub(super) fn copy_in(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        let allocation = self.holding(address, bytes.len())?;
        let offsets = allocation.offsets(address, bytes.len());
        allocation.landed[offsets.clone()].copy_from_slice(bytes);
        allocation.visible[offsets].copy_from_slice(bytes);
        Ok(())
    }

    pub(super) fn visible(&mut self, address: usize, len: usize) -> Result<&[u8]> {
        let (settling, now) = (self.settling.clone(), Instant::now());
        let allocation = self.holding(address, len)?;
        if !settling.is_empty() {
            allocation.reveal(|write| {
                Some(&write.serial) <= settling.get(&write.nic) && write.time + SETTLING_TIME <= now
            });
        }
        Ok(&allocation.visible[allocation.offsets(address, len)])
    }

    pub(super) fn reveal_all(&mut self, device: Ordinal) {
        self.of_device(device).for_each(|it| it.reveal(|_| true));
    }

    fn of_device(&mut self, device: Ordinal) -> impl Iterator<Item = &mut Allocation> {
        (self.allocations.values_mut()).filter(move |it| it.pin.device == device)
    }
}

/// As NICs see it.
impl Memory {
    /// The allocation in whose pages this range lies.
    pub(crate) fn pin(&self, address: usize, len: usize) -> Option<Pin> {
        let (first_page, allocation) = self.allocations.range(..=address).next_back()?;
        let end = (address - first_page).checked_add(len)?;
        (end <= allocation.landed.len()).then_some(allocation.pin)
    }

    fn pinned(&mut self, pin: Pin) -> &mut Allocation {
        match self.allocations.get_mut(&pin.first_page) {
            Some(allocation) if allocation.pin == pin => allocation,
            _ => broken(16, "GPU memory was freed under a live operation"),
        }
    }

    pub(crate) fn read(&mut self, pin: Pin, address: usize, len: usize) -> Vec<u8> {
        let allocation = self.pinned(pin);
        allocation.landed[allocation.offsets(address, len)].to_vec()
    }

    /// If `hidden_by` names a NIC, the GPU sees the bytes only once that one is flushed.
    pub(crate) fn write(
        &mut self,
        pin: Pin,
        address: usize,
        bytes: &[u8],
        hidden_by: Option<usize>,
    ) {
        self.serial += 1;
        let (serial, time) = (self.serial, Instant::now());
        let allocation = self.pinned(pin);
        let offsets = allocation.offsets(address, bytes.len());
        allocation.landed[offsets.clone()].copy_from_slice(bytes);
        match hidden_by {
            Some(_) if bytes.is_empty() => {}
            Some(nic) => (allocation.hidden).insert(offsets, HiddenWrite { nic, serial, time }),
            None => allocation.visible[offsets].copy_from_slice(bytes),
        }
    }

    /// Lets a NIC's writes show without a flush, since it cannot make one.
    pub(crate) fn begin_settling(&mut self, nic: usize) {
        self.settling.insert(nic, u64::MAX);
    }

    /// Its writes from now on need a flush again.
    pub(crate) fn end_settling(&mut self, nic: usize) {
        (self.settling.entry(nic)).and_modify(|last| *last = self.serial.min(*last));
    }

    pub(crate) fn awaits_flush(&self) -> bool {
        let mut hidden = self.allocations.values().flat_map(|it| it.hidden.iter());
        hidden.any(|(_, write)| Some(&write.serial) > self.settling.get(&write.nic))
    }

    pub(crate) fn begin_flush(&self, device: Ordinal, nic: usize) -> Flush {
        Flush {
            device,
            nic,
            serial: self.serial,
        }
    }

    pub(crate) fn end_flush(&mut self, flush: Flush) {
        for allocation in self.of_device(flush.device) {
            allocation.reveal(|write| write.nic == flush.nic && write.serial <= flush.serial);
        }
    }
}
