//! Moves 64 MiB from one process to another over four rails on loopback, and checks it.
//!
//! The parent listens, and passes its handle to a copy of itself through a pipe. Between two hosts,
//! use `Config::from_env` and carry the handle however you like.

use std::error::Error;
use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::{env, iter};

use multirail::config::Config;
use multirail::{Endpoint, Handle, Runtime};

const MESSAGES: u8 = 16;
const MESSAGE_BYTES: usize = 4 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let endpoint = Runtime::new(Config::loopback(4))?.open(0)?;
    if env::args().nth(1).as_deref() == Some("send") {
        send(&endpoint)
    } else {
        receive(&endpoint)
    }
}

fn receive(endpoint: &Endpoint) -> Result<(), Box<dyn Error>> {
    let listener = endpoint.listen()?;
    let mut child = Command::new(env::current_exe()?)
        .arg("send")
        .stdin(Stdio::piped())
        .spawn()?;
    child
        .stdin
        .take()
        .ok_or("no pipe")?
        .write_all(&listener.handle().to_bytes())?;
    let receiver = listener.accept().wait()?;

    let mut buffer = endpoint.buffer(MESSAGE_BYTES)?;
    for number in 0..MESSAGES {
        buffer = receiver.receive(buffer, 0).wait()?;
        assert!(
            buffer
                .iter()
                .copied()
                .eq(iter::repeat_n(number, MESSAGE_BYTES))
        );
    }
    assert!(child.wait()?.success());
    println!(
        "received {MESSAGES} messages over {} rails",
        receiver.rails()
    );
    Ok(())
}

fn send(endpoint: &Endpoint) -> Result<(), Box<dyn Error>> {
    let mut handle = [0; Handle::LEN];
    io::stdin().read_exact(&mut handle)?;
    let sender = endpoint.connect(&Handle::from_bytes(&handle)?).wait()?;

    let mut buffer = endpoint.buffer(MESSAGE_BYTES)?;
    for number in 0..MESSAGES {
        buffer.fill(number);
        buffer = sender.send(buffer, 0).wait()?;
    }
    Ok(())
}
