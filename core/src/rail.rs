//! What a protocol needs of a NIC.
//!
//! A [`Domain`] is one NIC: it registers memory and opens rails. A [`Rail`] is one engine's
//! completion queue on that NIC, with three endpoints:
//!
//! - the **message endpoint** sends and receives messages;
//! - the **RMA target** is where peers' writes and reads land, so [`Rail::fence`] can replace it to
//!   stop late ones;
//! - the **RMA initiator** posts our own, so [`Rail::cancel_rma`] can replace it to stop those.
//!
//! On a rail that [cannot fence](Capabilities::can_fence), they are one endpoint.
//!
//! A rail promises no order, between operations or within one. The RDMA protocol needs its writes,
//! and the SENDRECV protocol needs [tagged messages](Capabilities::tagged) instead.

#![allow(unsafe_code)]

use core::fmt;
use core::hash::{Hash, Hasher};

use crate::memory::Memory;

/// The most rails that one device can have.
pub const MAX_RAILS: usize = 4;

/// The most segments in one [gathered write](Rail::post_gathered_write).
pub const MAX_WRITE_SEGMENTS: usize = 4;

/// An endpoint's name on the fabric.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    len: u8,
    bytes: [u8; Self::MAX_LEN],
}

impl Address {
    /// The longest name, in bytes.
    pub const MAX_LEN: usize = 56;

    /// Returns `None` if `name` is empty or longer than [`Self::MAX_LEN`].
    pub fn new(name: &[u8]) -> Option<Self> {
        let mut bytes = [0; Self::MAX_LEN];
        bytes.get_mut(..name.len())?.copy_from_slice(name);
        (!name.is_empty()).then_some(Self {
            len: name.len() as u8,
            bytes,
        })
    }

    /// The name, as the fabric gave it.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }
}

impl Hash for Address {
    fn hash<H: Hasher>(&self, state: &mut H) {
        // One short write: a handshake hashes dozens of these.
        state.write(&self.bytes[..usize::from(self.len)]);
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = self.as_bytes().iter();
        bytes.try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// A call to the fabric, or an operation on it, that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call}: {reason} (error {code}, provider error {provider_code})")]
#[non_exhaustive]
pub struct RailError {
    /// The name of the call or operation.
    pub call: &'static str,
    /// What `code` means.
    pub reason: &'static str,
    /// The fabric's error number, positive.
    pub code: i32,
    /// The provider's own error number, or 0.
    pub provider_code: i32,
}

impl RailError {
    /// An error without a provider's number.
    pub const fn new(call: &'static str, code: i32, reason: &'static str) -> Self {
        Self {
            call,
            reason,
            code,
            provider_code: 0,
        }
    }

    /// The same error with the provider's own number.
    #[must_use]
    pub const fn with_provider_code(self, provider_code: i32) -> Self {
        Self {
            provider_code,
            ..self
        }
    }
}

/// Who may reach registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Only operations posted here.
    Local,
    /// Also peers' reads and writes.
    Remote,
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The address, as the peer's [`Region::remote`] gave it, plus any offset.
    pub address: u64,
    /// The key of the peer's region on this rail.
    pub key: u64,
}

/// Memory registered with one [`Domain`]. Dropping it deregisters the memory.
pub trait Region: Send + Sync + 'static {
    /// How peers name the byte at `address`, which lies in this region.
    ///
    /// The rails of one device must agree on [`Remote::address`]; only their keys may differ.
    fn remote(&self, address: usize) -> Remote;
}

/// One NIC, shared by every engine on its device.
///
/// # Safety
///
/// Each region that it returns covers the memory asked for, and can be used on each rail that it
/// opens, as can the peers from that rail's directory.
pub unsafe trait Domain: Send + Sync + 'static {
    /// Memory registered here.
    type Region: Region;
    /// A rail through this NIC.
    type Rail: Rail<Region = Self::Region>;

    /// Registers `memory` for use on every rail of this domain. May block.
    ///
    /// # Safety
    ///
    /// The memory is mapped. With [`Access::Remote`], a peer that is given the region's key may
    /// read and write it until the region is dropped.
    unsafe fn register(&self, memory: &Memory, access: Access) -> Result<Self::Region, RailError>;

    /// Opens a rail with endpoints and a completion queue of its own. May block.
    fn open_rail(&self) -> Result<Self::Rail, RailError>;

    /// Names what it speaks on the wire, such as `efa-direct`. Nothing is ever sent to a listener
    /// whose name differs in its first 16 bytes.
    fn fabric(&self) -> &str {
        ""
    }

    /// Whether each write with an immediate takes a receive at its target, as on an EFA without
    /// unsolicited write receives. Peers that differ in this are refused.
    fn immediates_take_receives(&self) -> bool {
        false
    }
}

/// A rail's address vector, which any thread may use while another drives the rail.
pub trait Directory: Send + Sync + 'static {
    /// An endpoint that the rail can reach for as long as this value lives. Dropping it may block.
    type Peer: Send + 'static;

    /// Makes `address`, which may come from a peer and be garbage, reachable. May block.
    ///
    /// One address may be resolved many times over; each result stands alone. It still succeeds
    /// once the rail has closed.
    fn resolve(&self, address: &Address) -> Result<Self::Peer, RailError>;
}

/// What one rail can carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The longest message, in bytes.
    pub message_bytes: usize,
    /// The longest write, in bytes.
    pub write_bytes: usize,
    /// How many sends, writes and reads may be in flight together.
    pub transmits: usize,
    /// How many receives may be posted together. An engine posts 64, and more as it meets more peers.
    pub receives: usize,
    /// How many [`Completion::Landed`] may wait unread, beside a completion for every transmit and
    /// receive, before the queue overruns.
    pub immediates: usize,
}

/// What one rail can carry as tagged messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TaggedLimits {
    /// The longest one, in bytes.
    pub message_bytes: usize,
    /// How many tagged receives may be posted together. At most [`Limits::immediates`].
    pub receives: usize,
    /// How many messages each connection may send ahead of their receives: 0 unless the rail keeps
    /// those aside, without holding up any other.
    pub unexpected: usize,
}

/// How one kind of rail differs from another. Start from `default()`, and set its fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Whether [`Rail::fence`] can work, as it can by default. If not, the rail does not fail over,
    /// and aborting a receive closes its engine.
    pub can_fence: bool,
    /// Whether [`Directory::resolve`] may run while another thread posts or polls, as it may by
    /// default. If not, addresses are resolved under the engine's lock.
    pub resolves_concurrently: bool,
    /// Whether the NICs carry out writes by themselves. Then a write, even of no bytes, succeeds
    /// while the target's process is paused.
    pub is_offloaded: bool,
    /// Whether an offloaded rail has [`Rail::post_control_write`]. Then advertisements are written into rings.
    pub has_control_writes: bool,
    /// Whether messages to one endpoint keep their order (`FI_ORDER_SAS`), and [`Confirm::Delivered`] costs an
    /// extra acknowledgement. Then one such message [may stand for](crate::rdma::Options::confirms_sends) all before it.
    pub confirms_in_order: bool,
    /// Whether a post costs as much as a system call. Then the engine batches advertisements, copies
    /// small sends into messages rather than write them, and reads the clock for each large write.
    pub has_slow_posts: bool,
    /// How many segments [`Rail::post_gathered_write`] takes. With 1, the default, it is never called.
    pub write_segments: usize,
    /// What the rail can carry as tagged messages, if it has them.
    pub tagged: Option<TaggedLimits>,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self {
            can_fence: true,
            resolves_concurrently: true,
            is_offloaded: false,
            has_control_writes: false,
            confirms_in_order: false,
            has_slow_posts: false,
            write_segments: 1,
            tagged: None,
        }
    }
}

/// How many of a tag's low bits a rail must match. The others are 0.
pub const TAG_BITS: u32 = 48;

const NO_TAGS: RailError = RailError::new("post", 38, "the rail has no tagged messages");

/// Names an operation while it is in flight. Below [`Limits::transmits`] + [`Limits::receives`] +
/// [`TaggedLimits::receives`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(pub u16);

/// Registered bytes on this side of an operation.
#[derive(Debug)]
pub struct Local<'a, R> {
    /// The address of the first byte.
    pub address: usize,
    /// The number of bytes: at least one, except in a tagged operation or where the rail [is offloaded](Capabilities::is_offloaded).
    pub len: usize,
    /// The region that holds them.
    pub region: &'a R,
}

/// What a send's success must mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Confirm {
    /// Its buffer may be used again.
    Sent,
    /// It reached the peer, and so survives the closing of this rail.
    Delivered,
}

/// Whether a rail took an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Post {
    /// It is in flight, and will end in one completion or failure.
    Accepted,
    /// Not now: poll, and post it again. A refusal may concern only that peer.
    Refused,
}

/// Something that succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// An operation posted here ended.
    Done {
        /// What it was posted with.
        token: Token,
        /// For a receive, the length of the message. Otherwise meaningless.
        len: u32,
    },
    /// All of a peer's write is in place.
    Landed {
        /// The write's immediate data.
        immediate: u32,
        /// The write's length.
        len: u32,
    },
}

/// Something that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// An operation posted here. A failed write may have landed, wholly or in part.
    Operation(Token, RailError),
    /// An operation posted here, which may yet use its token and bytes until the rail is closed.
    Unfinished(Token, RailError),
    /// A tagged receive, which met a message that is longer.
    Overflowed(Token),
    /// Nothing posted here, such as a peer's write. The rail still works.
    Stray(RailError),
    /// The rail itself, which can no longer be trusted to report anything.
    Fatal(RailError),
}

/// What is known of a peer's host, without the help of the peer's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Liveness {
    /// The rail cannot tell. If the path is dead, transmits will fail in the end.
    Unknown,
    /// The host answers, so the endpoint's process may only be paused.
    Answers,
    /// The host has not answered.
    Silent,
    /// The host says that there is no such endpoint.
    Gone,
}

/// A peer's endpoint, as a rail's directory has resolved it.
pub type Resolved<R> = <<R as Rail>::Directory as Directory>::Peer;

/// One engine's endpoints and completion queue on one NIC.
///
/// Posting and polling must not block or allocate.
///
/// # Posting
///
/// Every `post_` method has the same safety contract:
///
/// - the local bytes lie in their region, which came from this rail's domain;
/// - the peer came from this rail's directory;
/// - the token is in range, and no operation in flight on this rail has it;
/// - the bytes, the region and the peer stay alive, and nothing else changes the bytes (nor reads
///   them, if the operation writes them), until the operation ends or the rail is closed.
///
/// # Safety
///
/// The protocol frees and reuses memory on a rail's word:
///
/// - an operation touches its local bytes only until its one completion or failure is polled, unless
///   that is [`Failure::Unfinished`], or [`cancel_rma`](Self::cancel_rma) or [`close`](Self::close) ends it;
/// - a receive writes no more than its buffer holds;
/// - nothing of a write lands after its own [`Completion::Landed`], and a write that succeeded
///   is in place;
/// - [`fence`](Self::fence), [`cancel_rma`](Self::cancel_rma) and [`close`](Self::close) do what they say.
#[allow(unused_variables, reason = "the defaults ignore their arguments")]
pub unsafe trait Rail: Send + 'static {
    /// Memory registered with this rail's domain.
    type Region: Region;
    /// This rail's address vector.
    type Directory: Directory;

    /// What this rail can carry.
    fn limits(&self) -> Limits;

    /// What this rail can do. An engine asks once.
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    /// A handle on this rail's address vector. It and its peers may outlive the rail.
    fn directory(&self) -> Self::Directory;

    /// The name of the message endpoint.
    fn address(&self) -> Address;

    /// The name of the present RMA target.
    fn landing_address(&self) -> Address;

    /// The name of the present RMA initiator, if peers must resolve that too before they take its writes.
    fn initiator_address(&self) -> Option<Address> {
        None
    }

    /// Offers `buffer` for the next message from any peer.
    ///
    /// # Safety
    ///
    /// See [posting](Self#posting).
    unsafe fn post_receive(
        &mut self,
        buffer: Local<'_, Self::Region>,
        token: Token,
    ) -> Result<Post, RailError>;

    /// As [`post_receive`](Self::post_receive), when the next post is another receive. The rail may hold
    /// this one back until then, to tell the NIC of both at once. If that post fails, this one may never
    /// end, which leaves the rail with fewer receives.
    ///
    /// # Safety
    ///
    /// See [posting](Self#posting).
    unsafe fn post_receive_with_more(
        &mut self,
        buffer: Local<'_, Self::Region>,
        token: Token,
    ) -> Result<Post, RailError> {
        // SAFETY: the caller's promise.
        unsafe { self.post_receive(buffer, token) }
    }

    /// Sends `message` to the message endpoint `to`.
    ///
    /// # Safety
    ///
    /// See [posting](Self#posting).
    unsafe fn post_send(
        &mut self,
        to: &Resolved<Self>,
        message: Local<'_, Self::Region>,
        confirm: Confirm,
        token: Token,
    ) -> Result<Post, RailError>;

    /// Writes `source` to `target` through the RMA target `to`, which then reports
    /// `immediate`, if there is one. The owner of `to` must have resolved this rail's [`address`](Self::address).
    ///
    /// Without an immediate, `to` may also be this rail's own message endpoint.
    ///
    /// # Safety
    ///
    /// See [posting](Self#posting).
    unsafe fn post_write(
        &mut self,
        to: &Resolved<Self>,
        source: Local<'_, Self::Region>,
        target: Remote,
        immediate: Option<u32>,
        token: Token,
    ) -> Result<Post, RailError>;

    /// As [`post_write`](Self::post_write), for up to [`Capabilities::write_segments`] sources, each with its target.
    /// They are one operation, of at most [`Limits::write_bytes`], and `immediate` comes after them all.
    ///
    /// # Safety
    ///
    /// See [posting](Self#posting). There is at least one segment, and no more than the rail takes.
    unsafe fn post_gathered_write(
        &mut self,
        to: &Resolved<Self>,
        segments: &[(Local<'_, Self::Region>, Remote)],
        immediate: Option<u32>,
        token: Token,
    ) -> Result<Post, RailError> {
        Err(RailError::new("post", 38, "the rail gathers no writes"))
    }

    /// Writes `source` to `target` as messages travel: from our message endpoint, and through the message
    /// endpoint `to`. So it waits behind no bulk data, and neither a fence nor a cancel stops it.
    ///
    /// # Safety
    ///
    /// See [posting](Self#posting).
    unsafe fn post_control_write(
        &mut self,
        to: &Resolved<Self>,
        source: Local<'_, Self::Region>,
        target: Remote,
        token: Token,
    ) -> Result<Post, RailError> {
        Err(RailError::new("post", 38, "the rail has no control writes"))
    }

    /// Reads `source` into `buffer` through the endpoint `from`, which may be this rail's own.
    ///
    /// # Safety
    ///
    /// See [posting](Self#posting).
    unsafe fn post_read(
        &mut self,
        from: &Resolved<Self>,
        buffer: Local<'_, Self::Region>,
        source: Remote,
        token: Token,
    ) -> Result<Post, RailError>;

    /// Offers `buffer` for the message with `tag`, from any peer. A longer message fails it.
    ///
    /// # Safety
    ///
    /// See [posting](Self#posting).
    unsafe fn post_tagged_receive(
        &mut self,
        buffer: Local<'_, Self::Region>,
        tag: u64,
        token: Token,
    ) -> Result<Post, RailError> {
        Err(NO_TAGS)
    }

    /// Sends `message` to the message endpoint `to`. Its success means [`Confirm::Delivered`].
    ///
    /// # Safety
    ///
    /// See [posting](Self#posting).
    unsafe fn post_tagged_send(
        &mut self,
        to: &Resolved<Self>,
        message: Local<'_, Self::Region>,
        tag: u64,
        token: Token,
    ) -> Result<Post, RailError> {
        Err(NO_TAGS)
    }

    /// Asks that a tagged receive which has met no message fail now. It may be ignored.
    fn cancel_tagged_receive(&mut self, token: Token) {}

    /// Makes progress and fills the start of `completions`, or reports one failure.
    ///
    /// Returns how many it filled: 0 only if it has nothing to report just now.
    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Failure>;

    /// Looks for a fault that no poll would show, and which closes the engine. It is called about
    /// twice a second, never in a data call. May block.
    fn check(&mut self) -> Result<(), RailError> {
        Ok(())
    }

    /// Replaces the RMA target by one with another name. May block. This is not `FI_FENCE`.
    ///
    /// Once it succeeds, no write or read through the old one moves another byte. Their unread
    /// [`Completion::Landed`] are either lost, or reported before [`poll`](Self::poll) next
    /// returns 0. If it fails, as it does where a rail has only one endpoint, nothing can be
    /// assumed, and the rail must be closed.
    fn fence(&mut self) -> Result<(), RailError>;

    /// As [`fence`](Self::fence), after that has failed, but leaves no RMA target. Messages
    /// still flow, and a later fence may open one. Returns whether it could.
    fn close_rma_target(&mut self) -> bool {
        false
    }

    /// Stops every write and read that was posted here, to any peer. May block.
    ///
    /// Once it succeeds, none of them touches its local bytes again, though what a write has already
    /// sent may still land at a peer. One to this rail's own device memory places no more. Each is either
    /// reported before [`poll`](Self::poll) next returns 0, or never. If it fails, as it does where a rail cannot fence, the rail must be closed.
    fn cancel_rma(&mut self) -> Result<(), RailError> {
        Err(RailError::new("cancel", 95, "the rail cannot stop a write"))
    }

    /// Asks that the transmits in flight to `to`, over a path that is dead, fail soon. It must not
    /// wait for them.
    fn abort_path(&mut self, to: &Resolved<Self>) {}

    /// Tests whether the host of `to` is up, after `to` has been silent. It is called a few times
    /// a second, until [`stop_host_probe`](Self::stop_host_probe).
    fn probe_host(&mut self, to: &Resolved<Self>) -> Liveness {
        Liveness::Unknown
    }

    /// Releases whatever [`probe_host`](Self::probe_host) holds for `to`, if anything.
    fn stop_host_probe(&mut self, to: &Resolved<Self>) {}

    /// Closes its endpoints, as dropping the rail does. May block.
    ///
    /// Afterwards no operation, ours or a peer's, touches memory through this rail. Nothing more
    /// is reported, and posts fail.
    fn close(&mut self);
}
