//! Two processes under tokio: one moves the blocks of a cache into the other with one-sided writes.
//!
//! The parent exports its cache, and waits for a message that says when it is full.

use std::env;
use std::error::Error;
use std::process::Stdio;

use multirail::config::Config;
use multirail::{Endpoint, Handle, RemoteBuffer, Runtime};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;
use tokio::task::JoinSet;

const BLOCKS: u8 = 32;
const BLOCK_BYTES: usize = 512 << 10;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let endpoint = Runtime::new(Config::loopback(4))?.open(0)?;
    if env::args().nth(1).as_deref() == Some("fill") {
        fill(&endpoint).await
    } else {
        host(&endpoint).await
    }
}

async fn host(endpoint: &Endpoint) -> Result<(), Box<dyn Error>> {
    let listener = endpoint.listen()?;
    let mut child = Command::new(env::current_exe()?)
        .arg("fill")
        .stdin(Stdio::piped())
        .spawn()?;
    let mut pipe = child.stdin.take().ok_or("no pipe")?;
    pipe.write_all(&listener.handle().to_bytes()).await?;
    let receiver = listener.accept().await?;

    let cache = receiver.export(endpoint.buffer(usize::from(BLOCKS) * BLOCK_BYTES)?)?;
    pipe.write_all(&cache.remote().to_bytes()).await?;
    receiver.receive(endpoint.buffer(0)?, 0).await?;

    let mut block = vec![0; BLOCK_BYTES];
    for number in 0..BLOCKS {
        cache.load(usize::from(number) * BLOCK_BYTES, &mut block);
        assert!(block == vec![number; BLOCK_BYTES]);
    }
    assert!(child.wait().await?.success());
    println!(
        "the peer wrote {BLOCKS} blocks over {} rails",
        receiver.rails()
    );
    Ok(())
}

async fn fill(endpoint: &Endpoint) -> Result<(), Box<dyn Error>> {
    let (mut pipe, mut handle, mut cache) = (
        tokio::io::stdin(),
        [0; Handle::LEN],
        [0; RemoteBuffer::ENCODED_LEN],
    );
    pipe.read_exact(&mut handle).await?;
    let sender = endpoint.connect(&Handle::from_bytes(&handle)?).await?;
    pipe.read_exact(&mut cache).await?;
    let cache = RemoteBuffer::from_bytes(&cache)?;

    // One registration, cut into blocks that travel apart.
    let mut blocks = endpoint.buffer(usize::from(BLOCKS) * BLOCK_BYTES)?;
    let mut writes = JoinSet::new();
    for number in (0..BLOCKS).rev() {
        let offset = usize::from(number) * BLOCK_BYTES;
        let mut block = blocks.split_off(offset);
        block.fill(number);
        writes.spawn(sender.write(block, &cache, offset as u64));
    }
    for written in writes.join_all().await {
        written?;
    }
    sender.send(endpoint.buffer(0)?, 0).await?;
    Ok(())
}
