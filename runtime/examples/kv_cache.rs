//! Moves a paged KV cache from two prefill processes to a decode process, cancels a request to one that
//! hangs, and replaces it. With `gpu`, the caches are in GPU memory. On a host without EFA:
//!
//! ```sh
//! FI_PROVIDER=tcp FI_TCP_IFACE=lo cargo run --example kv_cache [gpu]
//! ```
#![allow(unsafe_code)]

mod support;

use std::{env, io};

use multirail::config::Config;
use multirail::transfer::{Agent, Batch, Peer, Region, RemoteRegion, Transfer};
use multirail::{Error, Runtime, TransferError};

use support::{Result, Tensor, Worker};

const PAGES: usize = 64;
const PAGE_BYTES: usize = 16 << 10;

fn main() -> Result<()> {
    // A prefill process is this program again, with a name and a seed for its pages.
    let (name, seed) = Worker::role().unwrap_or(("decode".into(), 0));
    let agent = Runtime::new(Config::from_env()?)?.agent(0, &name)?;
    let tensor = Tensor::new(PAGES * PAGE_BYTES, env::args().any(|it| it == "gpu"))?;
    // SAFETY: the region keeps a clone of the tensor, and no Rust reference to its bytes is ever made.
    let cache =
        unsafe { agent.register_raw(tensor.address(), tensor.len(), PAGE_BYTES, tensor.clone()) }?;
    match name.as_str() {
        "decode" => decode(&agent, &cache, &tensor),
        _ => prefill(&agent, &cache, &tensor, seed),
    }
}

fn prefill(agent: &Agent, cache: &Region, tensor: &Tensor, seed: usize) -> Result<()> {
    for page in 0..PAGES {
        tensor.write(page * PAGE_BYTES, &contents(seed, page));
    }
    // An address travels by any means, here a pipe. The rest can go as notifications.
    let mut address = Vec::new();
    io::copy(&mut io::stdin(), &mut address)?;
    let decode = agent.add_peer(&address)?;
    decode.notify(&cache.descriptor())?.wait()?;
    loop {
        let done = agent.notification().wait()?;
        let request = String::from_utf8_lossy(done.bytes());
        println!("{} may free the pages of {request}", agent.name());
    }
}

fn decode(agent: &Agent, cache: &Region, tensor: &Tensor) -> Result<()> {
    let check = |ours: &[usize], from: &Prefill, theirs: &[usize]| {
        for (our_page, &their_page) in ours.iter().zip(theirs) {
            let page = tensor.read(our_page * PAGE_BYTES, PAGE_BYTES);
            assert!(page == contents(from.seed, their_page), "page {our_page}");
        }
    };
    let first = Prefill::start(agent, "prefill-0", 1)?;
    let second = Prefill::start(agent, "prefill-1", 2)?;

    // Each request's pages are scattered at both ends.
    let theirs: Vec<_> = (0..PAGES / 2).map(|it| it * 7 % PAGES).collect();
    let (even, odd): (Vec<_>, Vec<_>) = (0..PAGES).partition(|it| it % 2 == 0);
    let one = first.fetch("request 1", cache, &even, &theirs)?;
    let two = second.fetch("request 2", cache, &odd, &theirs)?;
    one.wait()?;
    two.wait()?;
    check(&even, &first, &theirs);
    check(&odd, &second, &theirs);

    // A cancelled request gives its pages back even if the peer hangs, and the other peer carries on.
    second.process.freeze()?;
    let stuck = second.fetch("request 3", cache, &odd, &theirs)?;
    stuck.cancel();
    let outcome = stuck.wait();
    assert!(matches!(
        outcome,
        Err(Error::Transfer(TransferError::Cancelled))
    ));
    first.fetch("request 4", cache, &odd, &theirs)?.wait()?;
    check(&odd, &first, &theirs);

    // A new process of the same name takes the place of a dead one.
    second.process.kill();
    let second = Prefill::start(agent, "prefill-1", 3)?;
    second.fetch("request 5", cache, &even, &theirs)?.wait()?;
    check(&even, &second, &theirs);
    check(&odd, &first, &theirs);
    println!("decode has checked every page");
    Ok(())
}

/// What decode knows of a prefill process.
struct Prefill {
    peer: Peer,
    cache: RemoteRegion,
    process: Worker,
    seed: usize,
}

impl Prefill {
    fn start(agent: &Agent, name: &str, seed: usize) -> Result<Self> {
        let process = Worker::start(name, seed, &agent.address())?;
        let hello = agent.notification().wait()?;
        let peer = agent.add_peer(&hello.address())?;
        Ok(Self {
            cache: peer.region(hello.bytes())?,
            peer,
            process,
            seed,
        })
    }

    /// Starts to read `theirs` into `ours`. The prefill process is notified once all have arrived.
    fn fetch(&self, id: &str, into: &Region, ours: &[usize], theirs: &[usize]) -> Result<Transfer> {
        let mut batch = Batch::new();
        batch.pages(into, ours, &self.cache, theirs)?;
        batch.notify(id.as_bytes())?;
        Ok(self.peer.read(&batch))
    }
}

/// No two pages are alike.
fn contents(seed: usize, page: usize) -> Vec<u8> {
    let words = (0..PAGE_BYTES / 4).map(|word| ((seed * PAGES + page) << 16 | word) as u32);
    words.flat_map(u32::to_ne_bytes).collect()
}
