//! An engine's regions, by the ids that transfers name them with.

use alloc::boxed::Box;
use alloc::vec::Vec;

use zerocopy::little_endian::U32;

use crate::base::{Error, MAX_REGIONS, Result, heap, rarely};
use crate::mr::{EngineLockToken, ExportedMemory, Span};
use crate::platform::Platform;
use crate::wire::{self, Counter, Encoder, RegionId};

/// How the CPU adds to the counters in a region of device memory, such as through GDRCopy.
pub trait Counters: Send {
    /// Adds `value` to the aligned 64-bit counter at `offset`, which lies in the region.
    ///
    /// It runs in a data call or in upkeep, under the engine's lock, and so must not wait. It gives
    /// `Ok(false)` to be called again later. An error fails the link that the signal came by.
    fn try_add(&mut self, offset: u64, value: u64) -> Result<bool, Error>;
}

pub(crate) struct Region<P: Platform> {
    serial: u32,
    pub(super) memory: ExportedMemory<P>,
    pub(super) counters: Option<Box<dyn Counters>>,
}

pub(crate) struct Regions<P: Platform> {
    by_slot: Vec<Option<Region<P>>>,
    count: usize,
    engine: u32,
    last_serial: u32,
    withdrawals: u32,
}

impl<P: Platform> Regions<P> {
    /// `engine` is a random number.
    pub(super) fn new(engine: u32) -> Self {
        Self {
            by_slot: Vec::new(),
            count: 0,
            engine,
            last_serial: 0,
            withdrawals: 0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub(crate) fn withdrawals(&self) -> u32 {
        self.withdrawals
    }

    /// The id that [`insert`](Self::insert) will take.
    pub(crate) fn reserve(&mut self) -> Result<RegionId> {
        if self.count == MAX_REGIONS {
            return Err(Error::TooManyRegions(MAX_REGIONS));
        } else if self.last_serial == u32::MAX - 1 {
            return Err(Error::Unsupported("4 billion regions in one engine's life"));
        } else if self.count == self.by_slot.len() {
            heap::push(&mut self.by_slot, None)?;
        }
        let slot = self.by_slot.iter().position(Option::is_none);
        Ok(RegionId {
            engine: self.engine.into(),
            serial: (self.last_serial + 1).into(),
            slot: (slot.expect("one is free") as u16).into(),
        })
    }

    pub(crate) fn insert(
        &mut self,
        id: RegionId,
        memory: ExportedMemory<P>,
        counters: Option<Box<dyn Counters>>,
    ) {
        let serial = id.serial.get();
        (self.last_serial, self.count) = (serial, self.count + 1);
        self.by_slot[usize::from(id.slot.get())] = Some(Region {
            serial,
            memory,
            counters,
        });
    }

    pub(super) fn withdraw(&mut self, id: RegionId) -> Region<P> {
        (self.withdrawals, self.count) = (self.withdrawals + 1, self.count - 1);
        let region = self.by_slot[usize::from(id.slot.get())].take();
        region.expect("a region is withdrawn once")
    }

    fn find(&mut self, id: RegionId) -> Option<&mut Region<P>> {
        let region = self.by_slot.get_mut(usize::from(id.slot.get()))?.as_mut()?;
        (id.engine == self.engine && id.serial == region.serial).then_some(region)
    }

    /// Puts `len` bytes of a region in flight.
    #[inline(always)]
    pub(super) fn span(
        &mut self,
        id: RegionId,
        offset: u64,
        len: u32,
        lock: &mut EngineLockToken,
    ) -> Result<Span<P>> {
        let span = self
            .find(id)
            .and_then(|it| it.memory.span(offset, len, lock));
        span.ok_or_else(|| match rarely(id).engine == self.engine {
            true => Error::RegionWithdrawn,
            false => Error::ForeignRegistration,
        })
    }

    /// Applies a peer's signal, and returns false if it must be tried again. One whose region has been
    /// withdrawn comes to nothing.
    #[inline(always)]
    pub(super) fn add(&mut self, counter: &Counter) -> Result<bool> {
        let (offset, value) = (counter.offset.get(), counter.add.get());
        let Some(region) = self.find(counter.region) else {
            return rarely(Ok(true));
        };
        match &mut region.counters {
            Some(counters) if region.memory.has_counter_at(offset) => {
                counters.try_add(offset, value)
            }
            _ if region.memory.add_to_counter(offset, value) => Ok(true),
            _ => Err(Error::Protocol("it signalled where there is no counter")),
        }
    }

    /// What a `Routing` says of the regions. Until one has been withdrawn, none needs listing.
    pub(super) fn describe(&self) -> wire::Regions {
        let listed_before = if self.withdrawals > 0 {
            self.last_serial + 1
        } else {
            0
        };
        wire::Regions {
            engine: self.engine.into(),
            listed_before: listed_before.into(),
            withdrawals: self.withdrawals.into(),
        }
    }

    /// The list that follows it.
    pub(super) fn serials(&self) -> impl FnOnce(&mut Encoder<'_>) {
        let listed = if self.withdrawals > 0 {
            &self.by_slot[..]
        } else {
            &[]
        };
        move |encoder| {
            for region in listed {
                *encoder.push::<U32>() = region.as_ref().map_or(0, |it| it.serial).into();
            }
        }
    }
}
