//! What the driver knows of threads: their contexts, and the stream captures that bind them.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, ThreadId};

use super::{DEVICES, Failure, Ordinal, Result, memory};
use crate::rules::broken;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

struct Capture {
    stream: usize,
    thread: ThreadId,
    mode: CaptureMode,
}

/// How often each primary context is retained.
static RETAINS: Mutex<[usize; DEVICES]> = Mutex::new([0; DEVICES]);
static CAPTURES: Mutex<Vec<Capture>> = Mutex::new(Vec::new());

thread_local! {
    // Never dropped, because clients call the driver from their exit handlers.
    static STACK: RefCell<ManuallyDrop<Vec<Ordinal>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
    static MODE: Cell<CaptureMode> = const { Cell::new(CaptureMode::Global) };
}

fn lock<T>(state: &Mutex<T>) -> MutexGuard<'_, T> {
    state.lock().expect("the pretend driver has panicked")
}

pub(super) fn retain(device: Ordinal) {
    lock(&RETAINS)[device] += 1;
}

/// The last release destroys the context, and its memory with it.
pub(super) fn release(device: Ordinal) -> Result<()> {
    let retains = &mut lock(&RETAINS)[device];
    *retains = retains.checked_sub(1).ok_or(Failure::InvalidContext)?;
    if *retains == 0 {
        memory().free_all(device);
    }
    Ok(())
}

pub(super) fn push(context: Ordinal) {
    STACK.with_borrow_mut(|stack| stack.push(context));
}

pub(super) fn pop() -> Option<Ordinal> {
    STACK.with_borrow_mut(|stack| stack.pop())
}

pub(super) fn current() -> Option<Ordinal> {
    STACK.with_borrow(|stack| stack.last().copied())
}

/// For calls that need a context.
pub(super) fn required() -> Result<Ordinal> {
    let device = current().ok_or(Failure::InvalidContext)?;
    let is_alive = lock(&RETAINS)[device] > 0;
    (is_alive.then_some(device)).ok_or(Failure::ContextIsDestroyed)
}

pub(super) fn exchange_capture_mode(mode: CaptureMode) -> CaptureMode {
    MODE.replace(mode)
}

pub(super) fn begin_capture(stream: usize, mode: CaptureMode) -> Result<()> {
    let mut captures = lock(&CAPTURES);
    if captures.iter().any(|capture| capture.stream == stream) {
        return Err(Failure::IllegalState);
    }
    captures.push(Capture {
        stream,
        thread: thread::current().id(),
        mode,
    });
    Ok(())
}

pub(super) fn end_capture(stream: usize) -> Result<()> {
    let mut captures = lock(&CAPTURES);
    let index = captures.iter().position(|capture| capture.stream == stream);
    let index = index.ok_or(Failure::IllegalState)?;
    let Capture { thread, mode, .. } = captures[index];
    if mode != CaptureMode::Relaxed && thread != thread::current().id() {
        return Err(Failure::CaptureWrongThread);
    }
    captures.remove(index);
    Ok(())
}

/// For calls that need a context and would invalidate a capture, which may be another thread's.
pub(super) fn required_outside_capture(call: &str) -> Result<Ordinal> {
    let device = required()?;
    let forbids = |capture: &Capture| match (MODE.get(), capture.mode) {
        (CaptureMode::Relaxed, _) | (_, CaptureMode::Relaxed) => false,
        (CaptureMode::Global, CaptureMode::Global) => true,
        _ => capture.thread == thread::current().id(),
    };
    if lock(&CAPTURES).iter().any(forbids) {
        broken(17, format!("{call} invalidated a stream capture"));
    }
    Ok(device)
}
