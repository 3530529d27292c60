//! Lets only the job's members in: each end of a connection proves that it has the job's secret.
//!
//! The server sends [`GREETING`] and a nonce. The client answers with a nonce and its proof, and the
//! server with its own proof, or with zeroes if the client's was wrong. A proof is an HMAC of the
//! role and both nonces. Nothing else is read before that, and nothing is read ahead, so a
//! connection can then be given to a child.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use hmac_sha256::HMAC;

const GREETING: [u8; 16] = *b"multirail check\n";
/// The most connections that are being served by threads of the listener's. Others are closed, and
/// members try again.
const THREADS_MAX: usize = 256;
/// A failure to accept, such as for want of descriptors, would otherwise repeat at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

type Block = [u8; 32];

/// The other end has another secret, so trying again would not help.
#[derive(Debug)]
pub(super) struct Stranger;

impl std::fmt::Display for Stranger {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("it belongs to another job, or its MULTIRAIL_CHECK_SECRET differs")
    }
}

#[derive(Clone)]
pub(super) struct Admission {
    pub(super) secret: Arc<str>,
    /// For connecting, and for each read and write from then on.
    pub(super) timeout: Duration,
}

impl Admission {
    pub(super) fn connect(&self, address: SocketAddr) -> Result<TcpStream> {
        let mut stream = TcpStream::connect_timeout(&address, self.timeout)?;
        self.configure(&stream)?;
        ensure!(read(&mut stream)? == GREETING, "it is not multirail check");
        let nonces = [read(&mut stream)?, nonce()?];
        stream.write_all(&[nonces[1], self.proof("client", nonces)].concat())?;
        ensure!(
            self.is_proof(&read(&mut stream)?, "server", nonces),
            Stranger
        );
        Ok(stream)
    }

    /// From now on gives each member that connects to `serve`, on a thread of its own.
    pub(super) fn serve(
        &self,
        listener: TcpListener,
        serve: impl Fn(TcpStream) + Send + Sync + 'static,
    ) {
        let shared = Arc::new((self.clone(), serve));
        thread::spawn(move || {
            loop {
                match listener.accept() {
                    Ok((stream, _)) if Arc::strong_count(&shared) <= THREADS_MAX => {
                        let shared = Arc::clone(&shared);
                        let _ = thread::Builder::new()
                            .spawn(move || shared.0.admit(stream).map(&shared.1));
                    }
                    Ok(_) => {}
                    Err(_) => thread::sleep(ACCEPT_PAUSE),
                }
            }
        });
    }

    fn admit(&self, mut stream: TcpStream) -> Result<TcpStream> {
        self.configure(&stream)?;
        let ours = nonce()?;
        stream.write_all(&[&GREETING[..], &ours].concat())?;
        let nonces = [ours, read(&mut stream)?];
        let is_member = self.is_proof(&read(&mut stream)?, "client", nonces);
        stream.write_all(&if is_member {
            self.proof("server", nonces)
        } else {
            [0; _]
        })?;
        ensure!(is_member, Stranger);
        Ok(stream)
    }

    fn configure(&self, stream: &TcpStream) -> Result<()> {
        stream.set_read_timeout(Some(self.timeout))?;
        stream.set_write_timeout(Some(self.timeout))?;
        Ok(stream.set_nodelay(true)?)
    }

    fn proof(&self, role: &str, nonces: [Block; 2]) -> Block {
        HMAC::mac(claim(role, nonces), &*self.secret)
    }

    fn is_proof(&self, proof: &Block, role: &str, nonces: [Block; 2]) -> bool {
        HMAC::verify(claim(role, nonces), &*self.secret, proof)
    }
}

fn claim(role: &str, nonces: [Block; 2]) -> Vec<u8> {
    [role.as_bytes(), nonces.as_flattened()].concat()
}

fn nonce() -> Result<Block> {
    let mut nonce = [0; _];
    getrandom::fill(&mut nonce).map_err(|error| anyhow!("cannot get random bytes: {error}"))?;
    Ok(nonce)
}

fn read<const BYTES: usize>(stream: &mut TcpStream) -> Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    stream
        .read_exact(&mut bytes)
        .context("it does not answer")?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    fn knowing(secret: &str) -> Admission {
        Admission {
            secret: secret.into(),
            timeout: Duration::from_secs(60),
        }
    }

    #[test]
    fn only_a_client_with_the_secret_is_served() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, (report, served)) = (listener.local_addr().unwrap(), mpsc::channel());
        knowing("ours").serve(listener, move |it| {
            report.send(it.peer_addr().unwrap()).unwrap()
        });

        let _silent = TcpStream::connect(address).unwrap();
        assert!(
            knowing("theirs")
                .connect(address)
                .unwrap_err()
                .is::<Stranger>()
        );
        let member = knowing("ours").connect(address).unwrap();
        assert_eq!(served.recv().unwrap(), member.local_addr().unwrap());
        assert!(served.try_recv().is_err());
    }

    #[test]
    fn a_proof_serves_one_role_on_one_connection() {
        let (admission, nonces) = (knowing("ours"), [[1; _], [2; _]]);
        let proof = admission.proof("client", nonces);
        assert!(admission.is_proof(&proof, "client", nonces));
        assert!(!admission.is_proof(&proof, "server", nonces));
        assert!(!admission.is_proof(&proof, "client", [[3; _], [2; _]]));
    }
}
