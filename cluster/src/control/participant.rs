//! One process's connection to the coordinator.

use std::io;
use std::net::{IpAddr, Shutdown, TcpStream, ToSocketAddrs};
use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rowferry_pserver::{Arbiter, Replication};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::deadlock::{Progress, Reporter};
use super::failure::FailureState;
use super::heartbeat::{Heartbeat, MISSED_HEARTBEATS};
use super::message::{self, FromCoordinator, Hello, Inbox, REPLY_TIMEOUT, ToCoordinator};
use super::waits::Waits;
use crate::error::{Error, ErrorKind, Result};
use crate::stop_signals;
use crate::supervisor::log;

const LONGEST_LINE: usize = 1 << 28;
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// How long a process outlives its launcher, so that it can report the error itself.
const ORPHAN_GRACE: Duration = Duration::from_secs(2);

/// Who a process is, and where its coordinator listens.
#[derive(Clone)]
pub(crate) struct Login {
    pub participant: usize,
    pub workers: usize,
    /// Whether the launcher holds the coordinator. Otherwise rank 0 does.
    pub is_supervised: bool,
    pub address: String,
    pub token: String,
}

/// Owns a [`Connection`], and dereferences to it.
pub(crate) struct Participant {
    connection: Arc<Connection>,
    /// Closes once the job has ended, in whichever way.
    answers: Mutex<mpsc::Receiver<FromCoordinator>>,
    timeout: Duration,
    heartbeat: Heartbeat,
}

/// What a participant shares with the thread that listens to the coordinator.
pub(crate) struct Connection {
    stream: TcpStream,
    writing: Mutex<()>,
    pub failure: Arc<FailureState>,
    pub waits: Waits,
    /// In a job with replicas.
    arbiter: OnceLock<Arc<Arbiter>>,
}

impl Connection {
    pub(crate) fn send(&self, message: &ToCoordinator) {
        let _writing = self.writing.lock();
        // The listening thread learns of a broken connection, and what was said before it broke.
        let _ = message::write(&self.stream, message);
    }

    /// Ends the job. Returns once the coordinator has told everyone, so the process may then exit.
    pub(crate) fn fail(&self, why: &str) {
        if self.failure.cause().is_none() {
            self.send(&ToCoordinator::Failed(why.chars().take(4000).collect()));
            self.await_cause(REPLY_TIMEOUT);
            self.failure.set(ErrorKind::Aborted, why.to_owned());
        }
    }

    /// Gives the coordinator a moment to say why the job has ended.
    pub(crate) fn await_cause(&self, timeout: Duration) -> Option<&str> {
        let start = Instant::now();
        while self.failure.cause().is_none() && start.elapsed() < timeout {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.failure.cause()
    }

    /// Listens and sends heartbeats until the job ends. An error means that the coordinator was lost.
    fn listen(
        &self,
        answers: &mpsc::Sender<FromCoordinator>,
        heartbeat: Heartbeat,
        is_first: bool,
    ) -> io::Result<()> {
        let mut inbox = Inbox::default();
        let mut last_heartbeat = Instant::now();
        let mut missed_heartbeats = 0;
        let mut reporter = Reporter::default();
        loop {
            for message in inbox.read(&self.stream, LONGEST_LINE)? {
                missed_heartbeats = 0;
                match message {
                    FromCoordinator::Heartbeat => {}
                    FromCoordinator::Stop { signal, reached } => {
                        stop_signals::pass_to_self(signal, reached);
                        self.failure.stop_signal.store(signal, Relaxed);
                    }
                    FromCoordinator::Departed { rank, progress } => {
                        *self.failure.departure.lock() = Some((rank, progress));
                    }
                    FromCoordinator::Gathered(_) | FromCoordinator::Behind(_) => {
                        drop(answers.send(message))
                    }
                    FromCoordinator::Replicas { places, news } => {
                        if let Some(arbiter) = self.arbiter.get() {
                            arbiter.places.send_replace(places);
                        }
                        news.iter().filter(|_| is_first).for_each(log);
                    }
                    FromCoordinator::Released => {
                        let _ = answers.send(message);
                        return Ok(());
                    }
                    FromCoordinator::Deadlocked(why) => {
                        self.failure.set(ErrorKind::Mismatch, why);
                        return Ok(());
                    }
                    FromCoordinator::Failed(cause) => {
                        self.failure.has_lost_a_peer.store(cause.lost.is_some(), Relaxed);
                        self.failure.set(ErrorKind::Aborted, cause.message);
                        return Ok(());
                    }
                }
            }
            if last_heartbeat.elapsed() >= heartbeat.0 {
                last_heartbeat = Instant::now();
                missed_heartbeats += 1;
                self.send(&ToCoordinator::Heartbeat(self.failure.reached.load(Relaxed)));
                if let Some(announcement) = reporter.on_heartbeat(self.waits.blocked()) {
                    self.send(&ToCoordinator::Blocked(announcement));
                }
            }
            if missed_heartbeats > MISSED_HEARTBEATS {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }
}

impl Participant {
    pub(crate) fn join(login: &Login, host: &str, timeout: Duration) -> Result<Self> {
        let Login { participant, workers, is_supervised, .. } = *login;
        let holder = if is_supervised { "the launcher" } else { "rank 0" };
        let coordinator = format!("{holder} at {}", login.address);
        let heartbeat = Heartbeat::from_environment()?;
        // A launcher listens before it starts anyone; rank 0 may simply be late.
        let retry_for = if is_supervised { Duration::ZERO } else { timeout };
        let stream = connect(&login.address, retry_for, heartbeat)
            .map_err(Error::cannot(format!("reach {coordinator}")))?;
        let connection = Arc::new(Connection {
            stream,
            writing: Mutex::new(()),
            failure: Arc::default(),
            waits: Waits::default(),
            arbiter: OnceLock::new(),
        });
        connection.send(&ToCoordinator::Hello(Hello {
            token: login.token.clone(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            participant,
            workers,
            host: host.to_owned(),
            heartbeat,
        }));

        let (sender, answers) = mpsc::channel();
        let listening = connection.clone();
        let listen = move || {
            let Err(loss) = listening.listen(&sender, heartbeat, participant == 0) else { return };
            let was_running = listening.failure.cause().is_none();
            let cause = match loss.kind() {
                io::ErrorKind::TimedOut => heartbeat.describe_silence(&coordinator),
                _ => format!("{coordinator} ended before the job did"),
            };
            listening.failure.has_lost_a_peer.store(was_running && !is_supervised, Relaxed);
            listening.failure.set(ErrorKind::Aborted, cause);
            drop(sender);
            if is_supervised && was_running {
                // Nobody else is left to end this process.
                std::thread::sleep(ORPHAN_GRACE);
                std::process::exit(1);
            }
        };
        let thread = std::thread::Builder::new().name("rf-heartbeat".to_owned());
        thread.spawn(listen).map_err(Error::cannot("start a thread"))?;
        Ok(Self { connection, answers: Mutex::new(answers), timeout, heartbeat })
    }

    /// The address of the interface by which this host reaches the coordinator.
    pub(crate) fn own_address(&self) -> Result<IpAddr> {
        Ok(self.stream.local_addr().map_err(Error::cannot("find this host's address"))?.ip())
    }

    /// Every participant's `value`, workers first.
    pub(crate) fn allgather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let value = serde_json::to_value(value).map_err(Error::cannot("describe this process"))?;
        self.send(&ToCoordinator::Allgather(value));
        let FromCoordinator::Gathered(values) = self.answer(self.timeout)? else {
            return Err(Error::aborted("the job ended while this process was joining it"));
        };
        serde_json::from_value(message::restore(values).into())
            .map_err(Error::cannot("understand the other ranks"))
    }

    /// Has the coordinator keep a map of the replicas on these servers, once all ranks have asked.
    pub(crate) fn replicate(&self, servers: &[String]) -> Replication {
        let connection = Arc::downgrade(&self.connection);
        let report = move |event| {
            if let Some(connection) = connection.upgrade() {
                connection.send(&ToCoordinator::Replicas(event));
            }
        };
        let arbiter = self.arbiter.get_or_init(|| Arbiter::new(servers.len(), report)).clone();
        self.send(&ToCoordinator::Replicate(servers.to_vec()));
        Replication { arbiter, patience: self.heartbeat.longest_silence() / 2 }
    }

    /// The ranks that had not reached this collective at their last heartbeat.
    pub(crate) fn ranks_behind(&self, sequence: u64) -> Vec<usize> {
        self.send(&ToCoordinator::WhoIsBehind(sequence));
        match self.answers.lock().recv_timeout(REPLY_TIMEOUT) {
            Ok(FromCoordinator::Behind(ranks)) => ranks,
            _ => Vec::new(),
        }
    }

    /// Says that this rank is done, and waits until all are.
    pub(crate) fn leave(&self, progress: Progress) -> Result<()> {
        self.send(&ToCoordinator::Leave(progress));
        self.await_release(self.timeout)
    }

    /// Makes every later call fail.
    pub(crate) fn close(&self) {
        self.failure.set(ErrorKind::Aborted, "the job has finished".to_owned());
    }

    /// Waits until all ranks are done.
    pub(crate) fn await_release(&self, timeout: Duration) -> Result<()> {
        while self.answer(timeout)? != FromCoordinator::Released {}
        Ok(())
    }

    /// `fail`, for a thread that may outlive this value.
    pub(crate) fn fail_callback(&self) -> Arc<dyn Fn(&str) + Send + Sync> {
        let connection = self.connection.clone();
        Arc::new(move |why| connection.fail(why))
    }

    fn answer(&self, timeout: Duration) -> Result<FromCoordinator> {
        let answer = rowferry_collective::receive(&self.answers.lock(), timeout);
        answer.map_err(|error| {
            let mut kind = ErrorKind::Aborted;
            if error == mpsc::RecvTimeoutError::Timeout {
                self.send(&ToCoordinator::TimedOut { seconds: timeout.as_secs_f64() });
                kind = ErrorKind::Timeout;
            }
            let cause = self.await_cause(REPLY_TIMEOUT);
            Error::new(kind, cause.unwrap_or("the job's coordinator does not answer"))
        })
    }
}

impl Deref for Participant {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl Drop for Participant {
    fn drop(&mut self) {
        self.close();
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

fn connect(address: &str, timeout: Duration, heartbeat: Heartbeat) -> io::Result<TcpStream> {
    let candidates: Vec<_> = address.to_socket_addrs()?.collect();
    let start = Instant::now();
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    loop {
        for candidate in &candidates {
            match TcpStream::connect_timeout(candidate, 5 * REPLY_TIMEOUT) {
                Ok(stream) => {
                    stream.set_nodelay(true)?;
                    stream.set_read_timeout(Some(heartbeat.poll_interval()))?;
                    stream.set_write_timeout(Some(REPLY_TIMEOUT))?;
                    return Ok(stream);
                }
                Err(error) => failure = error,
            }
        }
        if start.elapsed() >= timeout {
            return Err(failure);
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}
