//! The thread that listens to all members and carries out the [`Roster`]'s decisions.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use rowferry_pserver::limits::{lengthen_backlog, reserve_descriptors};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use subtle::ConstantTimeEq;

use super::message::{self, Cause, FromHub, Hello, Inbox, ToHub};
use super::roster::{Roster, Seating};
use super::{BEAT, MISSED_BEATS};
use crate::{Error, Result};

const LONGEST_LINE: usize = 1 << 20;
/// How soon the thread notices that its owner has gone.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// The meeting point of a job. It serves for as long as this value lives.
pub struct Hub {
    address: SocketAddr,
    token: String,
    state: Arc<Mutex<State>>,
}

struct State {
    token: String,
    roster: Roster,
    connections: Vec<Connection>,
}

struct Connection {
    stream: Arc<TcpStream>,
    inbox: Inbox,
    /// Known once the peer has shown the token.
    member: Option<usize>,
    beats_as_stranger: u32,
    is_closed: bool,
}

impl Hub {
    /// The hub of a launcher. It listens on a loopback port, with a new random token.
    pub fn on_loopback(seating: Seating) -> Result<Self> {
        // Besides its connection, a launcher holds two pipes for each member's output.
        reserve_descriptors(3 * seating.members()).map_err(Error::cannot("start the job"))?;
        let listener =
            TcpListener::bind("127.0.0.1:0").map_err(Error::cannot("listen on loopback"))?;
        Self::start(listener, seating, Self::new_token()?)
    }

    pub(crate) fn new_token() -> Result<String> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).map_err(Error::cannot("make a random token"))?;
        Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
    }

    pub(crate) fn start(listener: TcpListener, seating: Seating, token: String) -> Result<Self> {
        let roster = Roster::new(seating);
        let state =
            Arc::new(Mutex::new(State { token: token.clone(), roster, connections: Vec::new() }));
        let served = Arc::downgrade(&state);
        let start = || -> io::Result<SocketAddr> {
            let address = listener.local_addr()?;
            reserve_descriptors(seating.members())?;
            lengthen_backlog(&listener)?;
            listener.set_nonblocking(true)?;
            let thread = std::thread::Builder::new().name("rf-hub".to_owned());
            thread.spawn(move || serve(&listener, &served))?;
            Ok(address)
        };
        Ok(Self { address: start().map_err(Error::cannot("start the job's hub"))?, token, state })
    }

    /// Where members connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What members must show.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Why the job ended early, if it has.
    pub fn cause(&self) -> Option<Cause> {
        self.state.lock().roster.cause().cloned()
    }

    /// Whether this member has ever connected.
    pub fn has_joined(&self, member: usize) -> bool {
        self.state.lock().roster.has_joined(member)
    }

    /// Passes a signal on, which the process group `reached` has had already. Says for each rank
    /// whether it was there to be told.
    pub fn request_stop(&self, signal: i32, reached: Option<i32>) -> Vec<bool> {
        let state = self.state.lock();
        state.announce(Some(FromHub::Stop { signal, reached }));
        state.roster.listening_ranks()
    }

    /// Whether the ranks ask after their steps whether to stop.
    pub fn stops_on_signal(&self) -> bool {
        self.state.lock().roster.stops_on_signal
    }

    /// Whether all ranks have finished.
    pub fn is_released(&self) -> bool {
        self.state.lock().roster.is_released
    }

    /// The signal because of which the ranks stopped early, if they did.
    pub fn stopped_by(&self) -> Option<i32> {
        self.state.lock().roster.stopped_by
    }

    /// Ends the job, unless it has ended already.
    pub fn fail(&self, why: String) {
        let mut state = self.state.lock();
        let news = state.roster.fail(None, why);
        state.announce(news);
    }

    /// Ends the job because a member's process has, unless the job has ended already.
    pub fn lose(&self, member: usize) {
        let mut state = self.state.lock();
        let news = state.roster.lose(member);
        state.announce(news);
    }
}

fn serve(listener: &TcpListener, state: &Weak<Mutex<State>>) {
    let mut streams: Vec<Arc<TcpStream>> = Vec::new();
    let mut last_beat = Instant::now();
    loop {
        let mut sources: Vec<_> = streams.iter().map(|s| PollFd::new(s, PollFlags::IN)).collect();
        sources.push(PollFd::new(listener, PollFlags::IN));
        // After a signal nothing is marked ready, and the loop comes round again.
        let _ = poll(&mut sources, Some(&NAP));
        let Some(state) = state.upgrade() else { return };
        let mut state = state.lock();
        for at in (0..streams.len()).filter(|&at| !sources[at].revents().is_empty()) {
            state.read(at);
        }
        while let Ok((stream, _)) = listener.accept() {
            state.accept(stream);
        }
        if last_beat.elapsed() >= BEAT {
            last_beat = Instant::now();
            state.beat();
        }
        state.connections.retain(|connection| !connection.is_closed);
        streams = state.connections.iter().map(|connection| connection.stream.clone()).collect();
    }
}

impl State {
    fn accept(&mut self, stream: TcpStream) {
        if stream.set_nodelay(true).and(stream.set_write_timeout(Some(BEAT))).is_ok() {
            let (stream, inbox) = (Arc::new(stream), Inbox::default());
            let stranger =
                Connection { stream, inbox, member: None, beats_as_stranger: 0, is_closed: false };
            self.connections.push(stranger);
        }
    }

    fn read(&mut self, at: usize) {
        let connection = &mut self.connections[at];
        let Ok(messages) = connection.inbox.read(&connection.stream, LONGEST_LINE) else {
            connection.is_closed = true;
            let news = connection.member.and_then(|member| self.roster.lose(member));
            return self.announce(news);
        };
        for message in messages {
            let news = match (self.connections[at].member, message) {
                (Some(member), message) => self.roster.hear(member, message),
                (None, ToHub::Hello(hello)) => self.greet(at, hello),
                (None, _) => None,
            };
            self.announce(news);
        }
    }

    fn greet(&mut self, at: usize, hello: Hello) -> Option<FromHub> {
        let connection = &mut self.connections[at];
        let turn_away = |connection: &Connection, message| {
            let _ = message::write(
                &connection.stream,
                &FromHub::Failed(Cause { lost: None, message, witness: None }),
            );
        };
        if !bool::from(hello.token.as_bytes().ct_eq(self.token.as_bytes())) {
            turn_away(
                connection,
                "the job refused this token; give every rank the same ROWFERRY_TOKEN".into(),
            );
            return None;
        }
        if let Some(cause) = self.roster.cause() {
            turn_away(connection, cause.message.clone());
            return None;
        }
        let member = hello.member;
        if let Err(why) = self.roster.admit(hello) {
            turn_away(connection, why.clone());
            return self.roster.fail(None, why);
        }
        connection.member = Some(member);
        None
    }

    fn beat(&mut self) {
        for stranger in self.connections.iter_mut().filter(|c| c.member.is_none()) {
            stranger.beats_as_stranger += 1;
            stranger.is_closed |= stranger.beats_as_stranger > MISSED_BEATS;
        }
        let news = self.roster.tick();
        self.announce(news.or(Some(FromHub::Beat)));
    }

    /// Rank 0 hears last: this thread may live in its process, which may then exit.
    fn announce(&self, news: Option<FromHub>) {
        let Some(line) = news.as_ref().map(message::line) else { return };
        let members = self.connections.iter().filter(|connection| connection.member.is_some());
        let (first_rank, others): (Vec<_>, Vec<_>) = members.partition(|c| c.member == Some(0));
        for connection in others.into_iter().chain(first_rank) {
            // A member that cannot be written to is found by its silence or its closed socket.
            let _ = (&*connection.stream).write_all(&line);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use serde_json::Value;

    use super::*;
    use crate::bootstrap::Card;

    fn join(workers: usize) -> (Hub, Vec<BufReader<TcpStream>>) {
        let hub = Hub::on_loopback(Seating { workers, servers: 0 }).unwrap();
        let join = |member| {
            let stream = TcpStream::connect(hub.address()).unwrap();
            let (token, version) = (hub.token().into(), env!("CARGO_PKG_VERSION").into());
            let hello = Hello { token, version, member, workers, host: String::new() };
            message::write(&stream, &ToHub::Hello(hello)).unwrap();
            BufReader::new(stream)
        };
        let members = (0..workers).map(join).collect();
        (hub, members)
    }

    /// The next message that is no heartbeat, and its bytes. Silent members end the job at last.
    fn hear(member: &mut BufReader<TcpStream>) -> (FromHub, usize) {
        let lines = member.lines().map(Result::unwrap);
        let mut heard = lines.map(|line| (serde_json::from_str(&line).unwrap(), line.len()));
        heard.find(|(message, _)| *message != FromHub::Beat).unwrap()
    }

    #[test]
    fn an_allgather_of_cards_brings_each_member_under_16_bytes_a_rank() {
        let card = |rank: usize| {
            let (host, machine) = (format!("node{}", rank / 8), format!("{:016x}", rank / 8));
            let card = Card { host, machine, cpus: (0..128).collect(), ..Card::default() };
            serde_json::to_value(card).unwrap()
        };
        let cards: Vec<Value> = (0..128).map(card).collect();
        let (_hub, mut members) = join(cards.len());
        for (member, card) in members.iter().zip(&cards) {
            message::write(member.get_ref(), &ToHub::Share(card.clone())).unwrap();
        }
        for member in &mut members {
            let (FromHub::Gathered(parts), bytes) = hear(member) else { panic!("no cards came") };
            assert_eq!(message::restore(parts), cards);
            assert!(bytes < 16 * cards.len(), "{bytes}");
        }
    }

    #[test]
    fn a_busy_hub_has_room_for_256_callers() {
        let hub = Hub::on_loopback(Seating { workers: 256, servers: 0 }).unwrap();
        let _busy = hub.state.lock();
        let call = |_| TcpStream::connect_timeout(&hub.address(), 5 * BEAT).ok();
        assert_eq!((0..256).map_while(call).count(), 256);
    }
}
