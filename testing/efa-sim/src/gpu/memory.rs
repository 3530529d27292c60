//! GPU memory, with two copies of each byte: what NICs have written, and what the GPU sees so far.
//!
//! A flush makes a NIC's writes visible. A NIC that cannot be flushed is *settling*: its writes
//! become visible by themselves after a short time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use rangemap::{RangeMap, RangeSet};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::real::RealGpu;
use super::{Failure, GPU_PAGE_BYTES, Ordinal, Result, arena, check};
use crate::memory::page_bytes;
use crate::rules::broken;
use crate::settings::{Flaw, is_gpu_real};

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
    /// The lengths of the ranges that are kept for mappings, by their first address.
    reservations: BTreeMap<usize, usize>,
    /// Numbers allocations and the NICs' writes.
    serial: u64,
    /// By NIC, the last of its writes that need no flush, but only time.
    settling: BTreeMap<usize, u64>,
    /// If set, NICs and GDRCopy reach this GPU, which hides no write.
    real: Option<RealGpu>,
}

#[derive(Debug)]
struct Allocation {
    device: Ordinal,
    first_page: usize,
    /// Also its buffer id.
    serial: u64,
    /// Whether it is mapped into reserved addresses. A range may span adjacent mappings.
    is_mapping: bool,
    /// The addresses that the client asked for, among those of the pages.
    asked: Range<usize>,
    landed: Vec<u8>,
    visible: Vec<u8>,
    /// The offsets at which NICs have written bytes that the GPU does not see yet.
    hidden: RangeMap<usize, HiddenWrite>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct HiddenWrite {
    nic: usize,
    serial: u64,
    time: Instant,
}

/// Refers to the allocations at some addresses, and never to later ones at the same addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct Pin {
    pub(crate) device: Ordinal,
    /// The serial when it was pinned. A later allocation at those addresses has a higher one.
    serial: u64,
}

/// What the driver says of an allocation.
#[derive(Clone, Debug)]
pub(super) struct Description {
    pub(super) device: Ordinal,
    pub(super) buffer_id: u64,
    pub(super) addresses: Range<usize>,
}

/// The part of a range that one allocation holds.
struct Segment {
    first_page: usize,
    in_allocation: Range<usize>,
    in_range: Range<usize>,
}

/// What a self read will have made visible: one NIC's earlier writes to one GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flush {
    device: Ordinal,
    nic: usize,
    serial: u64,
}

/// The whole GPU pages that hold these addresses.
pub(super) fn gpu_pages(addresses: Range<usize>) -> Range<usize> {
    addresses.start & !(GPU_PAGE_BYTES - 1)..addresses.end.next_multiple_of(GPU_PAGE_BYTES)
}

impl Allocation {
    fn pages(&self) -> Range<usize> {
        self.first_page..self.first_page + self.landed.len()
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
    pub(super) fn new() -> Self {
        let is_real = is_gpu_real().unwrap_or_else(|why| panic!("efa-sim: {why}"));
        Self {
            real: is_real.then(RealGpu::open),
            ..Self::default()
        }
    }

    pub(super) fn is_real(&self) -> bool {
        self.real.is_some()
    }

    /// Takes the lowest free addresses, so that those just freed come back at once.
    fn take(&mut self, len: usize) -> Result<Range<usize>> {
        let arena = arena::addresses().filter(|arena| len <= arena.len());
        let arena = arena.ok_or(Failure::OutOfMemory)?;
        let room = len.next_multiple_of(GPU_PAGE_BYTES);
        let gap = self.taken.gaps(&arena).find(|gap| gap.len() >= room);
        let start = gap.ok_or(Failure::OutOfMemory)?.start;
        self.taken.insert(start..start + room);
        Ok(start..start + len.next_multiple_of(page_bytes()))
    }

    fn back(
        &mut self,
        device: Ordinal,
        pages: Range<usize>,
        asked: Range<usize>,
        is_mapping: bool,
    ) {
        self.serial += 1;
        let allocation = Allocation {
            device,
            first_page: pages.start,
            serial: self.serial,
            is_mapping,
            asked,
            landed: vec![0; pages.len()],
            visible: vec![0; pages.len()],
            hidden: RangeMap::new(),
        };
        self.allocations.insert(pages.start, allocation);
    }

    pub(super) fn allocate(&mut self, device: Ordinal, len: usize) -> Result<usize> {
        let slack = usize::from(len < SMALL_BYTES) * SMALL_ALIGNMENT;
        let pages = self.take(slack + len)?;
        let address = pages.start + slack;
        self.back(device, pages, address..address + len, false);
        Ok(address)
    }

    pub(super) fn free(&mut self, address: usize) -> Result<()> {
        self.free_where(|it| !it.is_mapping && it.asked.start == address)
    }

    /// As when its context is destroyed, which mappings survive.
    pub(super) fn free_all(&mut self, device: Ordinal) {
        _ = self.free_where(|it| !it.is_mapping && it.device == device);
    }

    /// Fails if there is none to free.
    fn free_where(&mut self, is_freed: impl Fn(&Allocation) -> bool) -> Result<()> {
        let mut outcome = Err(Failure::InvalidValue);
        for (_, freed) in self.allocations.extract_if(.., |_, it| is_freed(it)) {
            if !freed.is_mapping {
                self.taken.remove(gpu_pages(freed.pages()));
            }
            outcome = Ok(());
        }
        outcome
    }

    pub(super) fn reserve(&mut self, len: usize) -> Result<usize> {
        let pages = self.take(len)?;
        self.reservations.insert(pages.start, len);
        Ok(pages.start)
    }

    pub(super) fn unreserve(&mut self, pages: Range<usize>) -> Result<()> {
        check(self.reservations.get(&pages.start) == Some(&pages.len()) && self.is_bare(&pages))?;
        self.reservations.remove(&pages.start);
        self.taken.remove(pages);
        Ok(())
    }

    pub(super) fn map(&mut self, device: Ordinal, pages: Range<usize>) -> Result<()> {
        let reservation = self.reservations.range(..=pages.start).next_back();
        check(
            reservation.is_some_and(|(start, len)| pages.end <= start + len)
                && self.is_bare(&pages),
        )?;
        self.back(device, pages.clone(), pages, true);
        Ok(())
    }

    pub(super) fn unmap(&mut self, pages: Range<usize>) -> Result<()> {
        self.free_where(|it| {
            it.is_mapping && pages.start <= it.first_page && it.pages().end <= pages.end
        })
    }

    fn is_bare(&self, pages: &Range<usize>) -> bool {
        let last = self.allocations.range(..pages.end).next_back();
        last.is_none_or(|(_, it)| it.pages().end <= pages.start)
    }

    fn at(&self, address: usize) -> Option<&Allocation> {
        let (_, nearest) = self.allocations.range(..=address).next_back()?;
        nearest.pages().contains(&address).then_some(nearest)
    }

    /// Cuts a range where its allocations meet, if it lies within the `bounds` of each.
    fn segments(
        &self,
        address: usize,
        len: usize,
        bounds: impl Fn(&Allocation) -> Option<Range<usize>>,
    ) -> Option<Vec<Segment>> {
        let (mut segments, mut start, end) = (Vec::new(), address, address.checked_add(len)?);
        while start < end {
            let allocation = self.at(start)?;
            let stop = bounds(allocation)
                .filter(|it| it.contains(&start))?
                .end
                .min(end);
            if !allocation.is_mapping && (start, stop) != (address, end) {
                return None;
            }
            let first_page = allocation.first_page;
            segments.push(Segment {
                first_page,
                in_allocation: start - first_page..stop - first_page,
                in_range: start - address..stop - address,
            });
            start = stop;
        }
        Some(segments)
    }

    fn holder(&mut self, segment: &Segment) -> &mut Allocation {
        (self.allocations.get_mut(&segment.first_page)).expect("it was just found")
    }

    fn asked_segments(&self, address: usize, len: usize) -> Result<Vec<Segment>> {
        (self.segments(address, len, |it| Some(it.asked.clone()))).ok_or(Failure::InvalidValue)
    }

    pub(super) fn describe(&self, address: usize) -> Result<Description> {
        let description = self.describe_page(address);
        (description.filter(|it| it.addresses.contains(&address))).ok_or(Failure::InvalidValue)
    }

    pub(super) fn describe_page(&self, address: usize) -> Option<Description> {
        self.at(address).map(|allocation| Description {
            device: allocation.device,
            buffer_id: match Flaw::BufferIds.is_on() {
                true => allocation.first_page as u64,
                false => allocation.serial,
            },
            addresses: allocation.asked.clone(),
        })
    }

    pub(super) fn copy_in(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        for segment in self.asked_segments(address, bytes.len())? {
            let (allocation, bytes) = (self.holder(&segment), &bytes[segment.in_range]);
            allocation.landed[segment.in_allocation.clone()].copy_from_slice(bytes);
            allocation.visible[segment.in_allocation].copy_from_slice(bytes);
        }
        Ok(())
    }

    pub(super) fn fill(&mut self, address: usize, byte: u8, len: usize) -> Result<()> {
        self.asked_segments(address, len)?;
        self.copy_in(address, &vec![byte; len])
    }

    /// Whether `cuMemMap` put the memory at `address` there.
    pub(super) fn is_mapping(&self, address: usize) -> bool {
        self.at(address).is_some_and(|it| it.is_mapping)
    }

    /// Gives `copy` each segment of what the GPU sees, with its offset in the range.
    pub(super) fn copy_out(
        &mut self,
        address: usize,
        len: usize,
        mut copy: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        let (settling, now) = (self.settling.clone(), Instant::now());
        for segment in self.asked_segments(address, len)? {
            let allocation = self.holder(&segment);
            if !settling.is_empty() {
                allocation.reveal(|write| {
                    Some(&write.serial) <= settling.get(&write.nic)
                        && write.time + SETTLING_TIME <= now
                });
            }
            copy(
                segment.in_range.start,
                &allocation.visible[segment.in_allocation],
            );
        }
        Ok(())
    }

    pub(super) fn reveal_all(&mut self, device: Ordinal) {
        self.of_device(device).for_each(|it| it.reveal(|_| true));
    }

    fn of_device(&mut self, device: Ordinal) -> impl Iterator<Item = &mut Allocation> {
        (self.allocations.values_mut()).filter(move |it| it.device == device)
    }
}

/// As the CPU sees it through GDRCopy. Nothing here flushes a NIC's writes.
impl Memory {
    /// The one allocation that holds all these GPU pages.
    pub(super) fn pin_gpu_pages(&self, pages: &Range<usize>) -> Option<Pin> {
        if self.is_real() {
            return self.pin(pages.start, 1);
        }
        let allocation = self.at(pages.start)?;
        (pages.end <= gpu_pages(allocation.pages()).end).then_some(Pin {
            device: allocation.device,
            serial: self.serial,
        })
    }

    /// The allocation that was pinned at `address`, and the offsets of `len` bytes from there.
    fn mapped(&mut self, pin: Pin, address: usize, len: usize) -> (&mut Allocation, Range<usize>) {
        let nearest = self.allocations.range_mut(..=address).next_back();
        let holds = |it: &&mut Allocation| {
            it.serial <= pin.serial && it.asked.start <= address && address + len <= it.asked.end
        };
        let Some(allocation) = nearest.map(|(_, it)| it).filter(holds) else {
            broken(
                20,
                "a copy reached GPU memory that is not allocated, or was freed",
            );
        };
        let offset = address - allocation.first_page;
        (allocation, offset..offset + len)
    }

    pub(super) fn store(&mut self, pin: Pin, address: usize, bytes: &[u8]) {
        if let Some(real) = &mut self.real {
            return real.write(address, bytes);
        }
        let (allocation, offsets) = self.mapped(pin, address, bytes.len());
        allocation.landed[offsets.clone()].copy_from_slice(bytes);
        allocation.visible[offsets].copy_from_slice(bytes);
        self.resume_streams();
    }

    pub(super) fn load(&mut self, pin: Pin, address: usize, len: usize) -> Vec<u8> {
        if let Some(real) = &mut self.real {
            return real.read(address, len);
        }
        let (allocation, offsets) = self.mapped(pin, address, len);
        allocation.visible[offsets].to_vec()
    }
}

/// As NICs see it.
impl Memory {
    /// The allocations in whose pages this range lies, if they are one GPU's.
    pub(crate) fn pin(&self, address: usize, len: usize) -> Option<Pin> {
        if let Some(real) = &self.real {
            return real
                .owner_of(address)
                .map(|device| Pin { device, serial: 0 });
        }
        let (device, serial) = (self.at(address)?.device, self.serial);
        self.segments(address, len, |it| (it.device == device).then(|| it.pages()))?;
        Some(Pin { device, serial })
    }

    fn pinned(&self, pin: Pin, address: usize, len: usize) -> Vec<Segment> {
        self.segments(address, len, |it| {
            (it.serial <= pin.serial).then(|| it.pages())
        })
        .unwrap_or_else(|| broken(16, "GPU memory was freed under a live operation"))
    }

    pub(crate) fn read(&mut self, pin: Pin, address: usize, len: usize) -> Vec<u8> {
        if let Some(real) = &mut self.real {
            return real.read(address, len);
        }
        let mut bytes = Vec::with_capacity(len);
        for segment in self.pinned(pin, address, len) {
            bytes.extend_from_slice(&self.holder(&segment).landed[segment.in_allocation]);
        }
        bytes
    }

    /// If `hidden_by` names a NIC, the GPU sees the bytes only once that one is flushed.
    pub(crate) fn write(
        &mut self,
        pin: Pin,
        address: usize,
        bytes: &[u8],
        hidden_by: Option<usize>,
    ) {
        if let Some(real) = &mut self.real {
            return real.write(address, bytes);
        }
        self.serial += 1;
        let (serial, time) = (self.serial, Instant::now());
        for segment in self.pinned(pin, address, bytes.len()) {
            let (allocation, bytes) = (self.holder(&segment), &bytes[segment.in_range]);
            let offsets = segment.in_allocation;
            allocation.landed[offsets.clone()].copy_from_slice(bytes);
            match hidden_by {
                Some(nic) => (allocation.hidden).insert(offsets, HiddenWrite { nic, serial, time }),
                None => allocation.visible[offsets].copy_from_slice(bytes),
            }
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
