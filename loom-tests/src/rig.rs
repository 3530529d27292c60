//! An engine that is connected to itself, for models of the protocol.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use multirail_core::memory::{Memory, MemoryKind};
use multirail_core::rdma::{
    Device, Engine, Options, Receiver, Registration, RequestId, Sender, Slice,
};

use crate::{Bound, Model, Payload, explore, spawn};

/// How many calls anything may take when no other thread is in the way.
const CALLS_MAX: usize = 16;

/// The user's memory. Loom fails the model if two accesses race, or if one follows `free`.
#[derive(Debug)]
pub struct Buffer(Payload);

impl Buffer {
    /// How many bytes the protocol is told that it has.
    pub const LEN: usize = 8;
    const FREED: usize = usize::MAX;

    /// Reads what it holds.
    pub fn read(&self) -> usize {
        let value = self.0.get();
        assert_ne!(value, Self::FREED, "the buffer was used after it was freed");
        value
    }

    /// Replaces what it holds.
    pub fn write(&self, value: usize) {
        self.read();
        self.0.set(value);
    }

    /// Stands for giving the memory back to the system.
    pub fn free(&self) {
        self.write(Self::FREED);
    }
}

/// Both ends of one connection, and a registered buffer for each.
#[derive(Debug)]
#[expect(missing_docs, reason = "models take it apart by these names")]
pub struct Rig {
    pub nic: Model,
    pub engine: Engine<Model>,
    pub sender: Sender<Model>,
    pub receiver: Receiver<Model>,
    pub source: Registration<Model>,
    pub target: Registration<Model>,
}

impl Rig {
    /// What the source holds.
    pub const MESSAGE: usize = 7;

    fn new(buffers: &[Buffer; 2]) -> Self {
        let nic = Model::default();
        let mut options = Options::default();
        (options.eager_bytes_max, options.cache_registrations) = (None, false);
        let device = Device::new(nic.clone(), vec![nic.clone()], options).unwrap();
        let engine = device.open_engine().unwrap();
        let [source, target] = buffers.each_ref().map(|buffer| {
            let start = ptr::from_ref(buffer).expose_provenance();
            let memory = Memory::new(start, Buffer::LEN, MemoryKind::Cuda(0));
            // SAFETY: only the rail touches device memory, and it knows that this is a `Buffer`.
            unsafe { engine.register(memory) }.unwrap()
        });
        let mut listener = engine.listen().unwrap();
        let mut connecting = engine.connect(&listener.handle()).unwrap();
        let receiver = Self::soon(|| listener.accept().unwrap());
        let sender = Self::soon(|| connecting.poll().unwrap());
        Self {
            nic,
            engine,
            sender,
            receiver,
            source,
            target,
        }
    }

    /// Repeats a call that says "not yet", which without a race it must soon stop doing.
    pub fn soon<T>(mut call: impl FnMut() -> Option<T>) -> T {
        (0..CALLS_MAX)
            .find_map(|_| call())
            .expect("the call makes progress")
    }

    /// All the bytes of `registration`.
    pub fn whole(registration: &Registration<Model>) -> Slice<'_, Model> {
        let memory = registration.memory();
        registration.slice(memory.start, memory.len).unwrap()
    }

    /// Starts to receive into the target.
    pub fn receive(&mut self) -> RequestId {
        let group = [(Self::whole(&self.target), 0)];
        Self::soon(|| self.receiver.receive(&group).unwrap())
    }

    /// Starts to send the source, once a receive has been started.
    pub fn send(&mut self) -> RequestId {
        Self::soon(|| self.sender.send(Self::whole(&self.source), 0).unwrap())
    }
}

/// As [`explore`], giving `model` a rig with its source and target buffers.
pub fn explore_engine(bound: Bound, model: impl Fn(Rig, &[Buffer; 2]) + Send + Sync + 'static) {
    let model = Arc::new(model);
    explore(bound, move || {
        let model = Arc::clone(&model);
        // The first thread's stack cannot be enlarged.
        let body = spawn(move || {
            let buffers = [Rig::MESSAGE, 0].map(|value| Buffer(Payload::new(value)));
            model(Rig::new(&buffers), &buffers);
        });
        body.join();
    });
}
