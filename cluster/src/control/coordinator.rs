//! The thread that listens to all participants and carries out the [`Membership`]'s decisions.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use rowferry_pserver::limits::{lengthen_backlog, reserve_descriptors};
use rowferry_pserver::{Event, ReplicaMap};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use subtle::ConstantTimeEq;

use super::heartbeat::{Heartbeat, MISSED_HEARTBEATS};
use super::membership::{JobSize, Membership, Status};
use super::message::{self, Cause, FromCoordinator, Hello, Inbox, REPLY_TIMEOUT, ToCoordinator};
use crate::error::{Error, Result};

const LONGEST_LINE: usize = 1 << 20;

/// It serves for as long as this value lives.
pub(crate) struct Coordinator {
    /// Where participants connect.
    pub address: SocketAddr,
    /// What participants must show.
    pub token: String,
    state: Arc<Mutex<State>>,
}

struct State {
    token: String,
    membership: Membership,
    connections: Vec<Connection>,
}

struct Connection {
    stream: Arc<TcpStream>,
    inbox: Inbox,
    /// Known once the peer has shown the token.
    participant: Option<usize>,
    heartbeats_without_token: u32,
    is_closed: bool,
}

impl Coordinator {
    /// The coordinator of a launcher. It listens on a loopback port, with a new random token.
    pub(crate) fn on_loopback(size: JobSize) -> Result<Self> {
        // Besides its connection, a launcher holds two pipes for each participant's output.
        reserve_descriptors(3 * size.participants()).map_err(Error::cannot("start the job"))?;
        let listener =
            TcpListener::bind("127.0.0.1:0").map_err(Error::cannot("listen on loopback"))?;
        Self::start(listener, size, Self::new_token()?)
    }

    pub(crate) fn new_token() -> Result<String> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).map_err(Error::cannot("make a random token"))?;
        Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
    }

    pub(crate) fn start(listener: TcpListener, size: JobSize, token: String) -> Result<Self> {
        let heartbeat = Heartbeat::from_environment()?;
        let membership = Membership::new(size, heartbeat);
        let state = State { token: token.clone(), membership, connections: Vec::new() };
        let state = Arc::new(Mutex::new(state));
        let served = Arc::downgrade(&state);
        let start = || -> io::Result<SocketAddr> {
            let address = listener.local_addr()?;
            reserve_descriptors(size.participants())?;
            lengthen_backlog(&listener)?;
            listener.set_nonblocking(true)?;
            let thread = std::thread::Builder::new().name("rf-coordinator".to_owned());
            thread.spawn(move || serve(&listener, &served, heartbeat))?;
            Ok(address)
        };
        let address = start().map_err(Error::cannot("start the job's coordinator"))?;
        Ok(Self { address, token, state })
    }

    pub(crate) fn status(&self) -> Status {
        self.state.lock().membership.status.clone()
    }

    /// Whether this participant has ever connected.
    pub(crate) fn has_joined(&self, participant: usize) -> bool {
        self.state.lock().membership.has_joined(participant)
    }

    /// Passes a signal on, which the process group `reached` has had already. Says for each rank
    /// whether it was there to be told.
    pub(crate) fn request_stop(&self, signal: i32, reached: Option<i32>) -> Vec<bool> {
        let state = self.state.lock();
        state.announce(Some(FromCoordinator::Stop { signal, reached }));
        state.membership.listening_ranks()
    }

    /// Ends the job, unless it has ended already.
    pub(crate) fn fail(&self, why: String) {
        let mut state = self.state.lock();
        let announcement = state.membership.fail(None, why);
        state.announce(announcement);
    }

    /// In a job with replicas, the others go on if they can.
    pub(crate) fn lose_server(&self, server: usize, how: String) {
        let mut state = self.state.lock();
        let announcement = state.membership.move_replicas(Event::ServerEnded { server, how });
        state.announce(announcement);
    }

    /// The servers that give no answer, and that the job has gone on without.
    pub(crate) fn expendable_servers(&self) -> Vec<usize> {
        self.state.lock().membership.replicas.as_ref().map_or(Vec::new(), ReplicaMap::expendable)
    }

    /// Ends the job because a participant's process has, unless the job has ended already.
    pub(crate) fn lose(&self, participant: usize) {
        let mut state = self.state.lock();
        let announcement = state.membership.lose(participant);
        state.announce(announcement);
    }
}

fn serve(listener: &TcpListener, state: &Weak<Mutex<State>>, heartbeat: Heartbeat) {
    // This is also how soon the thread notices that its owner has gone.
    let timeout = Timespec::try_from(heartbeat.poll_interval() / 2).ok();
    let mut streams: Vec<Arc<TcpStream>> = Vec::new();
    let mut last_heartbeat = Instant::now();
    loop {
        let mut sources: Vec<_> = streams.iter().map(|s| PollFd::new(s, PollFlags::IN)).collect();
        sources.push(PollFd::new(listener, PollFlags::IN));
        // After a signal nothing is marked ready, and the loop comes round again.
        let _ = poll(&mut sources, timeout.as_ref());
        let Some(state) = state.upgrade() else { return };
        let mut state = state.lock();
        for at in (0..streams.len()).filter(|&at| !sources[at].revents().is_empty()) {
            state.read(at);
        }
        while let Ok((stream, _)) = listener.accept() {
            state.accept(stream);
        }
        if last_heartbeat.elapsed() >= heartbeat.0 {
            last_heartbeat = Instant::now();
            state.on_heartbeat();
        }
        state.connections.retain(|connection| !connection.is_closed);
        streams = state.connections.iter().map(|connection| connection.stream.clone()).collect();
    }
}

impl State {
    fn accept(&mut self, stream: TcpStream) {
        if stream.set_nodelay(true).and(stream.set_write_timeout(Some(REPLY_TIMEOUT))).is_ok() {
            self.connections.push(Connection {
                stream: Arc::new(stream),
                inbox: Inbox::default(),
                participant: None,
                heartbeats_without_token: 0,
                is_closed: false,
            });
        }
    }

    fn read(&mut self, at: usize) {
        let connection = &mut self.connections[at];
        let Ok(messages) = connection.inbox.read(&connection.stream, LONGEST_LINE) else {
            connection.is_closed = true;
            let announcement = connection.participant.and_then(|lost| self.membership.lose(lost));
            return self.announce(announcement);
        };
        for message in messages {
            let announcement = match (self.connections[at].participant, message) {
                (Some(participant), message) => self.membership.handle(participant, message),
                (None, ToCoordinator::Hello(hello)) => self.admit(at, hello),
                (None, _) => None,
            };
            self.announce(announcement);
        }
    }

    fn admit(&mut self, at: usize, hello: Hello) -> Option<FromCoordinator> {
        let connection = &mut self.connections[at];
        let refuse = |why: &str| {
            let cause = Cause { message: why.to_owned(), ..Cause::default() };
            let _ = message::write(&connection.stream, &FromCoordinator::Failed(cause));
        };
        if !bool::from(hello.token.as_bytes().ct_eq(self.token.as_bytes())) {
            refuse("the job refused this token; give every rank the same ROWFERRY_TOKEN");
            return None;
        }
        if let Some(cause) = &self.membership.status.cause {
            refuse(&cause.message);
            return None;
        }
        let participant = hello.participant;
        if let Err(why) = self.membership.admit(hello) {
            refuse(&why);
            return self.membership.fail(None, why);
        }
        connection.participant = Some(participant);
        None
    }

    fn on_heartbeat(&mut self) {
        for connection in self.connections.iter_mut().filter(|c| c.participant.is_none()) {
            connection.heartbeats_without_token += 1;
            connection.is_closed |= connection.heartbeats_without_token > MISSED_HEARTBEATS;
        }
        let announcement = self.membership.tick();
        self.announce(announcement.or(Some(FromCoordinator::Heartbeat)));
    }

    /// Rank 0 hears last: this thread may live in its process, which may then exit.
    fn announce(&self, announcement: Option<FromCoordinator>) {
        let Some(line) = announcement.as_ref().map(message::line) else { return };
        let joined = self.connections.iter().filter(|connection| connection.participant.is_some());
        let (first_rank, others): (Vec<_>, Vec<_>) = joined.partition(|c| c.participant == Some(0));
        for connection in others.into_iter().chain(first_rank) {
            // A participant that cannot be written to is found by its silence or its closed socket.
            let _ = (&*connection.stream).write_all(&line);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use serde_json::Value;

    use super::*;
    use crate::host::HostInfo;

    fn join(workers: usize) -> (Coordinator, Vec<BufReader<TcpStream>>) {
        let coordinator = Coordinator::on_loopback(JobSize { workers, servers: 0 }).unwrap();
        let join = |participant| {
            let stream = TcpStream::connect(coordinator.address).unwrap();
            let token = coordinator.token.clone();
            let version = env!("CARGO_PKG_VERSION").into();
            let hello = Hello {
                token,
                version,
                participant,
                workers,
                host: String::new(),
                heartbeat: Heartbeat::DEFAULT,
            };
            message::write(&stream, &ToCoordinator::Hello(hello)).unwrap();
            BufReader::new(stream)
        };
        let participants = (0..workers).map(join).collect();
        (coordinator, participants)
    }

    /// The next message that is no heartbeat, and its bytes. Silent participants end the job at last.
    fn receive(participant: &mut BufReader<TcpStream>) -> (FromCoordinator, usize) {
        let lines = participant.lines().map(Result::unwrap);
        let mut heard = lines.map(|line| (serde_json::from_str(&line).unwrap(), line.len()));
        heard.find(|(message, _)| *message != FromCoordinator::Heartbeat).unwrap()
    }

    #[test]
    fn an_allgather_of_host_info_brings_each_participant_under_16_bytes_a_rank() {
        let info = |rank: usize| {
            let host = format!("node{}", rank / 8);
            let machine = format!("{:016x}", rank / 8);
            let info = HostInfo { host, machine, cpus: (0..128).collect(), ..HostInfo::default() };
            serde_json::to_value(info).unwrap()
        };
        let infos: Vec<Value> = (0..128).map(info).collect();
        let (_coordinator, mut participants) = join(infos.len());
        for (participant, info) in participants.iter().zip(&infos) {
            message::write(participant.get_ref(), &ToCoordinator::Allgather(info.clone())).unwrap();
        }
        for participant in &mut participants {
            let (FromCoordinator::Gathered(parts), bytes) = receive(participant) else {
                panic!("nothing was gathered")
            };
            assert_eq!(message::restore(parts), infos);
            assert!(bytes < 16 * infos.len(), "{bytes}");
        }
    }

    #[test]
    fn a_busy_coordinator_has_room_for_256_callers() {
        let coordinator = Coordinator::on_loopback(JobSize { workers: 256, servers: 0 }).unwrap();
        let _busy = coordinator.state.lock();
        let call = |_| TcpStream::connect_timeout(&coordinator.address, 5 * REPLY_TIMEOUT).ok();
        assert_eq!((0..256).map_while(call).count(), 256);
    }
}
