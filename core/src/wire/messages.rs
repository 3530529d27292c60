//! The layout of each message.
//!
//! Receives and eager messages are numbered in 64 bits, so a message that comes very late, or
//! twice, is never taken for a newer one.

use static_assertions::{assert_eq_size, const_assert};
use zerocopy::little_endian::{I32, U16, U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::base::{HostName, MAX_GROUP, MAX_RECEIVES, ProcessName, ProtocolId};
use crate::rail::{Address, MAX_RAILS, Region, Remote};
use crate::scheduler::CUT_ALIGNMENT;

/// The fixed part of a message.
pub(crate) trait Body:
    Copy + FromBytes + IntoBytes + Immutable + KnownLayout + Unaligned
{
    const KIND: u8;
}

macro_rules! layouts {
    ($($(#[$doc:meta])* struct $name:ident[$bytes:expr] $(= $kind:literal)? {
        $($(#[$field_doc:meta])* $field:ident: $type:ty,)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(C)]
        pub(crate) struct $name {
            $($(#[$field_doc])* pub(crate) $field: $type,)*
        }
        assert_eq_size!($name, [u8; $bytes]);
        $(impl Body for $name {
            const KIND: u8 = $kind;
        })?
    )*};
}

layouts! {
    struct Header[9] {
        kind: u8,
        /// The connection that the message is for. In a `Connect` or a `Reject`, the listener's token.
        to: U64,
    }

    /// Where some bytes lie in a peer's registered memory.
    #[derive(Default, PartialEq, Eq, Hash)]
    struct Location[41] {
        address: U64,
        keys: [U64; MAX_RAILS],
        /// The virtual address modulo 128, which `address` hides if it is an offset.
        alignment: u8,
    }

    struct WireAddress[57] {
        len: u8,
        bytes: [u8; Address::MAX_LEN],
    }

    /// What an engine says of itself.
    struct EngineInfo[318] {
        rails: u8,
        host: HostName,
        process: ProcessName,
        /// On offloaded rails, memory that holds nothing, for probes to write no bytes to.
        probe_target: Location,
        /// Each rail's RMA initiator. It is empty unless peers must resolve that.
        initiators: [WireAddress; MAX_RAILS],
    }

    /// Sender to listener: asks for a connection.
    struct Connect[568] = 1 {
        version: U16,
        from: U64,
        /// Modulo the number of shared rails, the rail for messages and small writes.
        home: u8,
        addresses: [WireAddress; MAX_RAILS],
        engine: EngineInfo,
        private_data: U64,
        /// Not 0 if the connection opens only with a `Ready`.
        is_tentative: u8,
        /// Not 0 if it asks an agent for a link.
        is_link: u8,
        /// Not 0 if an earlier link's writes may yet land, so that the agent must fence first.
        needs_fence: u8,
    }

    /// One of the receiver's rails.
    struct Endpoints[118] {
        messages: WireAddress,
        /// Empty if the rail takes no writes for now.
        rma_target: WireAddress,
        /// How many times the RMA target has been replaced.
        epoch: U32,
    }

    /// What has arrived of the open receives.
    struct Receipt[264] {
        /// Every receive before this one is complete.
        oldest: U64,
        /// For the receives from `oldest` on, and each of their buffers, a bit per stripe.
        stripes: [[u8; MAX_GROUP]; MAX_RECEIVES],
    }

    /// Receiver to sender: where to write. Accepts a connection, and follows each fence.
    ///
    /// On a link it also follows each withdrawal. After the first of those, the serial number of the region
    /// in each slot is added, with 0 for none.
    struct Routing[1134] = 2 {
        from: U64,
        rails: u8,
        home: u8,
        /// As in an `Advert` or a `Credit`.
        credit: U64,
        /// The key with which the receiver signs the descriptions of exported buffers.
        secret: U64,
        endpoints: [Endpoints; MAX_RAILS],
        receipt: Receipt,
        engine: EngineInfo,
        private_data: U64,
        window: Window,
        regions: Regions,
    }

    /// Receiver to sender: a receive. A `BufferDesc` for each of its buffers follows.
    struct Advert[23] = 3 {
        /// The sum of the receiver's epochs. A sender that knows of fewer awaits a `Routing`.
        fences: U32,
        /// Aligns what follows.
        reserved: [u8; 3],
        number: U64,
        /// Eager messages numbered below this may be sent.
        credit: U64,
    }

    /// One buffer of an advertised receive.
    struct BufferDesc[56] {
        tag: I32,
        capacity: U32,
        location: Location,
        /// The most stripes that the buffer may be written in: 0 if it is empty, or already filled eagerly.
        stripes: u8,
        /// Not 0 if the CPU can fill it, so that its send may come in a bundle.
        in_host_memory: u8,
        reserved: u8,
        /// The immediate data for an unstriped write.
        slot: U32,
    }

    /// Sender to receiver: a small message ahead of its advertisement. The payload follows.
    struct Eager[23] = 4 {
        number: U64,
        /// The message fills the first free buffer with its tag, from this receive on.
        first_receive: U64,
        tag: I32,
        /// Aligns the payload.
        reserved: [u8; 3],
    }

    /// Sender to receiver: a buffer is filled, whatever became of its immediates.
    struct Filled[13] = 5 {
        number: U64,
        buffer: u8,
        size: U32,
    }

    /// Sender to receiver: this RMA target must be replaced.
    struct Fence[10] = 6 {
        rail: u8,
        epoch: U32,
        /// Not 0 if a write has failed there. Otherwise the sender has cancelled it.
        has_failed: u8,
        /// How many one-sided stripes have succeeded, which the receiver may not see.
        stripes: U32,
    }

    /// Either way: this end is gone. A sender that has `FINISHED` adds a `Filled` for each of its
    /// latest writes, since it will not be there to answer a fence. On a link the initiator always
    /// adds a `Settled`, and the target its `Window`.
    struct Close[9] = 7 {
        reason: u8,
        /// If `FINISHED`, how many receives this end saw through, or how many numbers an initiator used.
        receives: U64,
    }

    /// Sender to listener: cannot connect, as it speaks this other protocol. The same in every version.
    struct Reject[19] = 8 {
        protocol: ProtocolId,
    }

    /// Receiver to sender, under SENDRECV: tagged messages numbered below this may be sent.
    struct Credit[8] = 9 {
        limit: U64,
    }

    /// Either way, for no connection: tests a rail. Only its completion matters.
    struct Probe[1] = 10 {
        reserved: u8,
    }

    /// Either way: this rail has failed between us.
    struct RailDown[1] = 11 {
        rail: u8,
    }

    /// Sender to receiver: advertisements of one buffer may be written into this ring.
    struct Ring[41] = 12 {
        location: Location,
    }

    /// Sender to receiver: its owner has taken the connection of a tentative `Connect`.
    struct Ready[1] = 15 {
        reserved: u8,
    }

    /// Receiver to sender: the receives before this one are not to cut a send or hold it up.
    struct Recall[8] = 16 {
        before: U64,
    }

    /// Receiver to sender, under SENDRECV: this receive is posted only once its message is announced.
    struct Deferred[8] = 17 {
        number: U64,
    }

    /// Sender to receiver, in answer: that message has been sent, or waits for credit.
    struct Announce[8] = 18 {
        number: U64,
    }

    /// Sender to receiver: so many sends that went in messages are done.
    struct Barrier[8] = 19 {
        sends: U64,
    }

    /// Names a region among all engines', and never another after it.
    #[derive(Default, PartialEq, Eq, Hash)]
    struct RegionId[10] {
        /// Its engine's random number.
        engine: U32,
        /// It counts that engine's regions, from 1.
        serial: U32,
        slot: U16,
    }

    /// What a link's target says of its engine's regions.
    #[derive(Default)]
    struct Regions[12] {
        /// As in a `RegionId`.
        engine: U32,
        /// A region with a lower serial number has been withdrawn, unless it is listed.
        listed_before: U32,
        withdrawals: U32,
    }

    /// Target to initiator: which of a link's numbered writes and notices have arrived.
    struct Window[34] = 20 {
        /// All before this one have.
        base: U64,
        /// A bit for each from `base` on.
        arrived: U128,
        /// Writes numbered below this may carry immediate data.
        limit: U64,
        /// What stands for the link in that.
        slot: U16,
    }

    /// Initiator to target: these numbers count as arrived. Each is a write that has succeeded, whatever
    /// became of its immediate, or a write or a notice of a transfer that has failed.
    struct Settled[24] = 21 {
        base: U64,
        /// A bit for each from `base` on.
        numbers: U128,
    }

    /// Initiator to target: a signal, a notification or both. The notification's bytes follow.
    struct Notice[60] = 22 {
        number: U64,
        base: U64,
        /// A bit for each number from `base` on that must arrive first.
        after: U128,
        has_signal: u8,
        has_notification: u8,
        counter: Counter,
    }

    /// What a signal adds, and where.
    #[derive(Default)]
    struct Counter[26] {
        region: RegionId,
        offset: U64,
        add: U64,
    }

    /// Initiator to target: nothing more will reach the regions of its first so many withdrawals.
    struct Released[4] = 23 {
        withdrawals: U32,
    }

    #[derive(Default)]
    struct WireTally[12] {
        messages: U32,
        bytes: U64,
    }

    /// Initiator to target, for its metrics: by rail, the puts and gets since the last of these.
    #[derive(Default)]
    struct Traffic[96] = 24 {
        puts: [WireTally; MAX_RAILS],
        gets: [WireTally; MAX_RAILS],
    }
}

// Sets of stripes and of buffers are bytes, and no set of stripes is `Receipt::ALL`.
const_assert!(MAX_RAILS < u8::BITS as usize);
const_assert!(MAX_GROUP <= u8::BITS as usize);

impl Location {
    /// Where the byte at `start` lies in `regions`, which has one region for each rail.
    pub(crate) fn of(regions: &[impl Region], start: usize) -> Self {
        let mut location = Self {
            alignment: (start % CUT_ALIGNMENT as usize) as u8,
            ..Self::default()
        };
        for (key, region) in location.keys.iter_mut().zip(regions) {
            *key = region.remote(start).key.into();
        }
        location.address = regions[0].remote(start).address.into();
        location
    }

    /// The place `offset` bytes on.
    pub(crate) fn plus(mut self, offset: u64) -> Self {
        let alignment = u64::from(self.alignment).wrapping_add(offset);
        self.alignment = (alignment % u64::from(CUT_ALIGNMENT)) as u8;
        self.address = self.address.get().wrapping_add(offset).into();
        self
    }

    /// How `rail` names the byte at `offset` from here.
    pub(crate) fn at(&self, rail: usize, offset: u32) -> Remote {
        Remote {
            address: self.address.get().wrapping_add(offset.into()),
            key: self.keys[rail].get(),
        }
    }
}

impl WireAddress {
    pub(crate) fn new(address: &Address) -> Self {
        let (name, mut bytes) = (address.as_bytes(), [0; Address::MAX_LEN]);
        bytes[..name.len()].copy_from_slice(name);
        Self {
            len: name.len() as u8,
            bytes,
        }
    }

    pub(crate) fn get(&self) -> Option<Address> {
        Address::new(self.bytes.get(..self.len.into())?)
    }
}

impl Routing {
    pub(crate) fn fences(&self) -> u32 {
        let epochs = self.endpoints.iter().map(|rail| rail.epoch.get());
        epochs.fold(0, u32::wrapping_add)
    }
}

impl Receipt {
    /// In place of a buffer's stripes: it is complete.
    pub(crate) const ALL: u8 = u8::MAX;

    /// The stripes that have arrived in one buffer of receive `number`.
    pub(crate) fn arrived(&self, number: u64, buffer: usize) -> u8 {
        match number.checked_sub(self.oldest.get()) {
            None => Self::ALL,
            Some(ahead) if ahead < MAX_RECEIVES as u64 => self.stripes[ahead as usize][buffer],
            Some(_) => 0,
        }
    }
}

impl Filled {
    /// In place of a size: the buffer was recalled, and no send will meet it.
    pub(crate) const RETURNED: u32 = 1 << 31;

    pub(crate) fn new(number: u64, buffer: usize, size: u32) -> Self {
        Self {
            number: number.into(),
            buffer: buffer as u8,
            size: size.into(),
        }
    }
}

impl Close {
    pub(crate) const FINISHED: u8 = 0;
    pub(crate) const ABORTED: u8 = 1;
    pub(crate) const REFUSED: u8 = 2;
    /// The answer to a `Routing` for a connection that no longer exists.
    pub(crate) const UNKNOWN: u8 = 3;
    /// The listener has closed while it waited for a `Ready`.
    pub(crate) const UNACCEPTED: u8 = 4;
    /// As `FINISHED`, but the connection's owner is aborting other connections.
    pub(crate) const FINISHED_IN_ABORT: u8 = 5;
    /// The connection met an error, whereas `ABORTED` is its owner's doing.
    pub(crate) const FAILED: u8 = 6;

    pub(crate) fn new(reason: u8, receives: u64) -> Self {
        let receives = receives.into();
        Self { reason, receives }
    }

    /// Whether the closing end had nothing in flight.
    pub(crate) fn is_orderly(&self) -> bool {
        matches!(self.reason, Self::FINISHED | Self::FINISHED_IN_ABORT)
    }
}

/// The kind of an `Advert` for a run of receives, which have one `BufferDesc` each.
pub(crate) const ADVERT_RUN: u8 = 13;

/// The kind of a message that holds whole sends: for each a `Filled`, and then its bytes.
pub(crate) const BUNDLE: u8 = 14;
