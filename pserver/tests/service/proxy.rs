//! A TCP proxy that counts bytes and pings, and can lose replies and connections.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

/// How an HTTP/2 PING frame starts, unless it answers one.
const PING: [u8; 9] = [0, 0, 8, 6, 0, 0, 0, 0, 0];

#[derive(Default)]
struct State {
    bytes: AtomicUsize,
    pings: AtomicUsize,
    swallows_replies: AtomicBool,
    clients: Mutex<Vec<TcpStream>>,
}

pub struct Proxy {
    pub address: SocketAddr,
    state: Arc<State>,
}

impl Proxy {
    pub fn start(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let state = proxy.state.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let server = TcpStream::connect(server).unwrap();
                for (from, to, is_reply) in [(&client, &server, false), (&server, &client, true)] {
                    let from = from.try_clone().unwrap();
                    let to = to.try_clone().unwrap();
                    let state = state.clone();
                    std::thread::spawn(move || forward(from, to, is_reply, &state));
                }
                state.clients.lock().unwrap().push(client);
            }
        });
        proxy
    }

    pub fn bytes(&self) -> usize {
        self.state.bytes.load(SeqCst)
    }

    pub fn pings(&self) -> usize {
        self.state.pings.load(SeqCst)
    }

    pub fn swallow_replies(&self) {
        self.state.swallows_replies.store(true, SeqCst);
    }

    /// Closes the connections so far. New ones work.
    pub fn cut(&self) {
        let clients = self.state.clients.lock().unwrap();
        for client in &*clients {
            client.shutdown(Shutdown::Both).unwrap();
        }
        self.state.swallows_replies.store(false, SeqCst);
    }
}

fn forward(mut from: TcpStream, mut to: TcpStream, is_reply: bool, state: &State) {
    let mut buffer = [0; 1 << 16];
    while let Ok(read @ 1..) = from.read(&mut buffer) {
        state.bytes.fetch_add(read, SeqCst);
        state.pings.fetch_add(buffer[..read].starts_with(&PING).into(), SeqCst);
        if !(is_reply && state.swallows_replies.load(SeqCst))
            && to.write_all(&buffer[..read]).is_err()
        {
            return;
        }
    }
}
