//! A runtime on loopback, and a connection with memory at both ends.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use multirail::config::Config;
use multirail::raw::{
    Engine, ExportOptions, Memory, MemoryKind, Receiver, Region, Registration, RequestId, Sender,
    Slice,
};
use multirail::{Runtime, TransferError};

/// The room for one message.
pub(crate) const SLOT_BYTES: usize = 1 << 20;

pub(crate) fn four_rails() -> Config {
    let mut config = Config::default();
    config.provider = Some("tcp".into());
    config.tcp_interface = Some("lo".into());
    config.force_num_rails = 4;
    config
}

/// A runtime, and the process to itself: one test takes away its descriptors.
pub(crate) fn start(config: Config) -> (MutexGuard<'static, ()>, Runtime) {
    static PROCESS: Mutex<()> = Mutex::new(());
    (
        PROCESS.lock().unwrap_or_else(PoisonError::into_inner),
        Runtime::new(config).unwrap(),
    )
}

/// Repeats `attempt` until it gives something.
#[track_caller]
pub(crate) fn retry<T>(mut attempt: impl FnMut() -> Result<Option<T>, TransferError>) -> T {
    let start = Instant::now();
    loop {
        match attempt().unwrap() {
            Some(value) => return value,
            None => assert!(start.elapsed() < Duration::from_secs(120), "it hangs"),
        }
        thread::sleep(Duration::from_micros(10));
    }
}

/// A registered slot for each tag.
pub(crate) struct Slots {
    /// Declared first, so that it ends before the bytes are freed.
    registration: Registration,
    bytes: Vec<u8>,
}

impl Slots {
    fn new(engine: &Engine) -> Self {
        let mut bytes = vec![0; multirail::MAX_GROUP * SLOT_BYTES];
        let memory = Memory::new(
            bytes.as_mut_ptr().expose_provenance(),
            bytes.len(),
            MemoryKind::Host,
        );
        // SAFETY: the bytes outlive the registration, and are touched only between requests.
        let registration = unsafe { engine.register(memory) }.unwrap();
        Self {
            registration,
            bytes,
        }
    }

    /// A region of the same bytes, which must be dropped first.
    pub(crate) fn export(&self) -> Region {
        // SAFETY: as in `new`.
        let registration = unsafe {
            self.registration
                .engine()
                .register(*self.registration.memory())
        };
        registration
            .unwrap()
            .export(ExportOptions::default())
            .unwrap()
    }

    pub(crate) fn slice(&self, tag: usize, len: usize) -> Slice<'_> {
        self.registration
            .slice(self.bytes.as_ptr().addr() + tag * SLOT_BYTES, len)
            .unwrap()
    }
}

pub(crate) struct Link {
    pub(crate) sender: Sender,
    pub(crate) receiver: Receiver,
    pub(crate) from: Slots,
    pub(crate) into: Slots,
    messages: u8,
}

impl Link {
    pub(crate) fn new(from: &Engine, to: &Engine) -> Self {
        let mut listener = to.listen().unwrap();
        let mut connecting = from.connect(&listener.handle()).unwrap();
        let receiver = retry(|| listener.accept());
        let sender = retry(|| connecting.poll());
        Self {
            sender,
            receiver,
            from: Slots::new(from),
            into: Slots::new(to),
            messages: 0,
        }
    }

    /// Starts a send of new contents.
    pub(crate) fn send(&mut self, tag: usize, len: usize) -> RequestId {
        self.messages = self.messages % 250 + 1;
        self.from.bytes[tag * SLOT_BYTES..][..len].fill(self.messages);
        retry(|| self.sender.send(self.from.slice(tag, len), tag as i32))
    }

    /// Starts a receive of the first `N` tags.
    pub(crate) fn receive<const N: usize>(&mut self) -> RequestId {
        let group: [_; N] =
            std::array::from_fn(|tag| (self.into.slice(tag, SLOT_BYTES), tag as i32));
        retry(|| self.receiver.receive(&group))
    }

    /// Waits for a receive and its sends, and checks what arrived.
    pub(crate) fn finish<const N: usize>(
        &mut self,
        receive: RequestId,
        sends: [RequestId; N],
        lens: [usize; N],
    ) {
        let (mut received, mut sent) = (None, [None; N]);
        retry(|| {
            for (sent, send) in sent
                .iter_mut()
                .zip(sends)
                .filter(|(sent, _)| sent.is_none())
            {
                *sent = self.sender.test(send)?;
            }
            if received.is_none() {
                received = self.receiver.test(receive)?;
            }
            Ok((received.is_some() && !sent.contains(&None)).then_some(()))
        });
        assert_eq!(sent, lens.map(Some));
        assert_eq!(*received.unwrap(), lens.map(|len| len as u32));
        for (tag, len) in lens.into_iter().enumerate() {
            let range = tag * SLOT_BYTES..tag * SLOT_BYTES + len;
            assert!(
                self.from.bytes[range.clone()] == self.into.bytes[range],
                "tag {tag} got wrong bytes"
            );
        }
    }

    /// Moves one message for each tag, with the receive posted first.
    pub(crate) fn carry<const N: usize>(&mut self, lens: [usize; N]) {
        let receive = self.receive::<N>();
        let sends = std::array::from_fn(|tag| self.send(tag, lens[tag]));
        self.finish(receive, sends, lens);
    }
}
