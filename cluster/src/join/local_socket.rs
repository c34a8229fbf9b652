//! How ranks on one host learn the coordinator's address and token when their launcher carries nothing.
//!
//! Rank 0 hands them out on a socket in Linux's abstract namespace, named after the job. It is no
//! file, so a crash leaves nothing stale behind. Both ends check that the other is the same user.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use xxhash_rust::xxh3::xxh3_64;

use crate::control::Coordinator;

const RETRY_INTERVAL: Duration = Duration::from_millis(10);

fn address(job: &str) -> io::Result<SocketAddr> {
    let user = geteuid().as_raw();
    let job = xxh3_64(job.as_bytes());
    SocketAddr::from_abstract_name(format!("rowferry-{user}-{job:016x}"))
}

fn check_user(stream: &UnixStream) -> io::Result<()> {
    let is_ours = socket_peercred(stream)?.uid == geteuid();
    if is_ours { Ok(()) } else { Err(io::Error::other("another user holds the job's socket")) }
}

/// Gives `invitation` to the next `ranks` that call, in the background, while the coordinator lives.
pub(super) fn offer(
    job: &str,
    invitation: String,
    mut ranks: usize,
    coordinator: &Arc<Coordinator>,
) -> io::Result<()> {
    let listener = UnixListener::bind_addr(&address(job)?)?;
    listener.set_nonblocking(true)?;
    let coordinator: Weak<Coordinator> = Arc::downgrade(coordinator);
    let serve = move || {
        while ranks > 0 && coordinator.strong_count() > 0 {
            let served = listener.accept().and_then(|(mut stream, _)| {
                check_user(&stream)?;
                stream.write_all(invitation.as_bytes())
            });
            match served {
                Ok(()) => ranks -= 1,
                Err(_) => std::thread::sleep(RETRY_INTERVAL),
            }
        }
    };
    std::thread::Builder::new().name("rf-invite".to_owned()).spawn(serve).map(drop)
}

pub(super) fn fetch(job: &str, timeout: Duration) -> io::Result<String> {
    let address = address(job)?;
    let start = Instant::now();
    let stream = loop {
        match UnixStream::connect_addr(&address) {
            Err(_) if start.elapsed() < timeout => std::thread::sleep(RETRY_INTERVAL),
            outcome => break outcome?,
        }
    };
    check_user(&stream)?;
    stream.set_read_timeout(Some(timeout))?;
    io::read_to_string(stream.take(1 << 10))
}
