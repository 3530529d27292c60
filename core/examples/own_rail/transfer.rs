//! Connects an engine to itself, and moves a few messages. Needs no `std`.

use alloc::vec::Vec;

use multirail_core::memory::{Memory, MemoryKind};
use multirail_core::platform::Platform;
use multirail_core::rdma::{Engine, Error, Receiver, Sender};

/// The first two messages go on one rail. The last is long enough to be striped.
const MESSAGE_BYTES: [usize; 3] = [100, 32 << 10, 1 << 20];
const TAG: i32 = 7;

/// Returns how many bytes were moved. Panics if any arrived wrong.
pub(crate) fn send_to_self<P: Platform>(engine: &Engine<P>) -> Result<usize, Error> {
    let mut listener = engine.listen()?;
    // Between two processes, the handle would travel as bytes.
    let mut connecting = engine.connect(&listener.handle())?;
    let mut receiver = wait(engine, || listener.accept())?;
    let mut sender = wait(engine, || connecting.poll())?;
    MESSAGE_BYTES
        .into_iter()
        .map(|len| move_message(&mut sender, &mut receiver, len))
        .sum()
}

fn move_message<P: Platform>(
    sender: &mut Sender<P>,
    receiver: &mut Receiver<P>,
    len: usize,
) -> Result<usize, Error> {
    let engine = &sender.engine().clone();
    let mut bytes: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
    bytes.resize(2 * len, 0);
    let start = bytes.as_mut_ptr().expose_provenance();
    // SAFETY: `bytes` outlives the registration, and is left alone until that is dropped.
    let registration = unsafe { engine.register(Memory::new(start, 2 * len, MemoryKind::Host)) }?;
    let source = registration.slice(start, len)?;
    let target = registration.slice(start + len, len)?;

    let receive = wait(engine, || receiver.receive(&[(target, TAG)]))?;
    let send = wait(engine, || sender.send(source, TAG))?;
    let received = wait(engine, || receiver.test(receive))?[0] as usize;
    let sent = wait(engine, || sender.test(send))?;
    drop(registration);

    assert_eq!((sent, received), (len, len));
    assert!(bytes[..len] == bytes[len..], "the message arrived wrong");
    Ok(received)
}

/// No call waits: each says "not yet" instead. A real runtime would leave upkeep to a timer.
fn wait<P: Platform, T>(
    engine: &Engine<P>,
    mut call: impl FnMut() -> Result<Option<T>, Error>,
) -> Result<T, Error> {
    loop {
        if let Some(result) = call()? {
            return Ok(result);
        }
        engine.upkeep()?;
    }
}
