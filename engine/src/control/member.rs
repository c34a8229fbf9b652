//! One process's connection to the hub.

use std::io;
use std::net::{IpAddr, Shutdown, TcpStream, ToSocketAddrs};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::deadlock::Reporter;
use super::message::{self, FromHub, Hello, Inbox, ToHub};
use super::{Alarm, BEAT, MISSED_BEATS, Progress, Waits};
use crate::bootstrap::{HubSite, Ticket};
use crate::{Error, ErrorKind, Result, stop};

const LONGEST_LINE: usize = 1 << 28;
const REDIAL: Duration = Duration::from_millis(50);
/// How long a process outlives its launcher, so that it can report the error itself.
const ORPHAN_GRACE: Duration = Duration::from_secs(2);

pub(crate) struct Member {
    line: Arc<Line>,
    /// Closes once the job has ended, for better or worse.
    answers: Mutex<mpsc::Receiver<FromHub>>,
    timeout: Duration,
}

struct Line {
    stream: TcpStream,
    writing: Mutex<()>,
    alarm: Arc<Alarm>,
    waits: Waits,
}

impl Line {
    fn say(&self, message: &ToHub) {
        let _writing = self.writing.lock();
        // The listening thread learns of a broken connection, and what was said before it broke.
        let _ = message::write(&self.stream, message);
    }

    fn fail(&self, why: &str) {
        if self.alarm.cause().is_none() {
            self.say(&ToHub::Failed(why.chars().take(4000).collect()));
            self.await_verdict(BEAT);
            self.alarm.ring(why.to_owned());
        }
    }

    fn await_verdict(&self, timeout: Duration) -> Option<&str> {
        let start = Instant::now();
        while self.alarm.cause().is_none() && start.elapsed() < timeout {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.alarm.cause()
    }

    /// Listens and beats until the job ends. An error means that the hub was lost.
    fn listen(&self, answers: &mpsc::Sender<FromHub>) -> io::Result<()> {
        let (mut inbox, mut last_beat, mut missed_beats) = (Inbox::default(), Instant::now(), 0);
        let mut reporter = Reporter::default();
        loop {
            for message in inbox.read(&self.stream, LONGEST_LINE)? {
                missed_beats = 0;
                match message {
                    FromHub::Beat => {}
                    FromHub::Stop { signal, reached } => {
                        stop::pass_to_self(signal, reached);
                        self.alarm.stop_signal.store(signal, Relaxed);
                    }
                    FromHub::Departed { rank, progress } => {
                        self.alarm.note_departure(rank, progress)
                    }
                    FromHub::Gathered(_) | FromHub::Behind(_) => drop(answers.send(message)),
                    FromHub::Released => {
                        let _ = answers.send(message);
                        return Ok(());
                    }
                    FromHub::Deadlocked(why) => {
                        self.alarm.ring_as(ErrorKind::Mismatch, why);
                        return Ok(());
                    }
                    FromHub::Failed(cause) => {
                        self.alarm.ring(cause.message);
                        return Ok(());
                    }
                }
            }
            if last_beat.elapsed() >= BEAT {
                (last_beat, missed_beats) = (Instant::now(), missed_beats + 1);
                self.say(&ToHub::Beat(self.alarm.reached()));
                if let Some(news) = reporter.beat(self.waits.standstill()) {
                    self.say(&ToHub::Standstill(news));
                }
            }
            if missed_beats > MISSED_BEATS {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }
}

impl Member {
    pub(crate) fn join(ticket: &Ticket, host: &str, timeout: Duration) -> Result<Self> {
        let Ticket { member, workers, site, .. } = *ticket;
        // A launcher listens before it starts anyone; rank 0 may simply be late.
        let retry_for = if site == HubSite::Launcher { Duration::ZERO } else { timeout };
        let stream = dial(&ticket.address, retry_for)
            .map_err(Error::cannot(format!("reach {site} at {}", ticket.address)))?;
        let line = Arc::new(Line {
            stream,
            writing: Mutex::new(()),
            alarm: Arc::default(),
            waits: Waits::default(),
        });
        let (token, host) = (ticket.token.clone(), host.to_owned());
        let version = env!("CARGO_PKG_VERSION").to_owned();
        line.say(&ToHub::Hello(Hello { token, version, member, workers, host }));

        let (sender, answers) = mpsc::channel();
        let (listening, address) = (line.clone(), ticket.address.clone());
        let listen = move || {
            let Err(loss) = listening.listen(&sender) else { return };
            let was_running = listening.alarm.cause().is_none();
            listening.alarm.ring(match loss.kind() {
                io::ErrorKind::TimedOut => format!("{site} at {address} has been silent for {MISSED_BEATS} s; it is frozen, or cut off from the network"),
                _ => format!("{site} at {address} ended before the job did"),
            });
            drop(sender);
            if site == HubSite::Launcher && was_running {
                // Nobody else is left to end this process.
                std::thread::sleep(ORPHAN_GRACE);
                std::process::exit(1);
            }
        };
        let thread = std::thread::Builder::new().name("rf-heartbeat".to_owned());
        thread.spawn(listen).map_err(Error::cannot("start a thread"))?;
        Ok(Self { line, answers: Mutex::new(answers), timeout })
    }

    pub(crate) fn alarm(&self) -> &Arc<Alarm> {
        &self.line.alarm
    }

    pub(crate) fn waits(&self) -> &Waits {
        &self.line.waits
    }

    /// The address of the interface by which this host reaches the hub.
    pub(crate) fn own_address(&self) -> Result<IpAddr> {
        let address =
            self.line.stream.local_addr().map_err(Error::cannot("find this host's address"))?;
        Ok(address.ip())
    }

    /// Every member's `value`, workers first.
    pub(crate) fn allgather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let value = serde_json::to_value(value).map_err(Error::cannot("describe this process"))?;
        self.line.say(&ToHub::Share(value));
        let FromHub::Gathered(values) = self.answer(self.timeout)? else {
            return Err(Error::aborted("the job ended while this process was joining it"));
        };
        serde_json::from_value(message::restore(values).into())
            .map_err(Error::cannot("understand the other ranks"))
    }

    /// The ranks that had not reached this collective at their last heartbeat.
    pub(crate) fn ranks_behind(&self, sequence: u64) -> Vec<usize> {
        self.line.say(&ToHub::WhoIsBehind(sequence));
        match self.answers.lock().recv_timeout(BEAT) {
            Ok(FromHub::Behind(ranks)) => ranks,
            _ => Vec::new(),
        }
    }

    pub(crate) fn say_interrupted(&self, witness: &str) {
        self.line.say(&ToHub::Interrupted(witness.to_owned()));
    }

    pub(crate) fn say_stops_on_signal(&self) {
        self.line.say(&ToHub::StopsOnSignal);
    }

    pub(crate) fn say_stopping(&self, signal: i32) {
        self.line.say(&ToHub::Stopping(signal));
    }

    /// Says that this rank is done, and waits until all are.
    pub(crate) fn leave(&self, progress: Progress) -> Result<()> {
        self.line.say(&ToHub::Leave(progress));
        self.await_release(self.timeout)
    }

    /// Makes every later call fail.
    pub(crate) fn close(&self) {
        self.alarm().ring("the job has finished".to_owned());
    }

    fn await_release(&self, timeout: Duration) -> Result<()> {
        while self.answer(timeout)? != FromHub::Released {}
        Ok(())
    }

    /// Waits until all ranks are done, which only the heartbeats bound.
    pub(crate) fn outlast_ranks(&self) -> Result<()> {
        self.await_release(Duration::MAX)
    }

    /// Ends the job. Returns once the hub has told everyone, so the process may then exit.
    pub(crate) fn fail(&self, why: &str) {
        self.line.fail(why);
    }

    /// `fail`, for a thread that may outlive this.
    pub(crate) fn failer(&self) -> Arc<dyn Fn(&str) + Send + Sync> {
        let line = self.line.clone();
        Arc::new(move |why| line.fail(why))
    }

    /// Gives the hub a moment to say why the job has ended.
    pub(crate) fn await_verdict(&self, timeout: Duration) -> Option<&str> {
        self.line.await_verdict(timeout)
    }

    fn answer(&self, timeout: Duration) -> Result<FromHub> {
        let answer = rowferry_collective::receive(&self.answers.lock(), timeout);
        answer.map_err(|error| {
            let mut kind = ErrorKind::Aborted;
            if error == mpsc::RecvTimeoutError::Timeout {
                self.line.say(&ToHub::Overdue { seconds: timeout.as_secs_f64() });
                kind = ErrorKind::Timeout;
            }
            Error::new(kind, self.await_verdict(BEAT).unwrap_or("the job's hub does not answer"))
        })
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.close();
        let _ = self.line.stream.shutdown(Shutdown::Both);
    }
}

fn dial(address: &str, timeout: Duration) -> io::Result<TcpStream> {
    let candidates: Vec<_> = address.to_socket_addrs()?.collect();
    let start = Instant::now();
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    loop {
        for candidate in &candidates {
            match TcpStream::connect_timeout(candidate, 5 * BEAT) {
                Ok(stream) => {
                    stream.set_nodelay(true)?;
                    stream.set_read_timeout(Some(BEAT / 4))?;
                    stream.set_write_timeout(Some(BEAT))?;
                    return Ok(stream);
                }
                Err(error) => failure = error,
            }
        }
        if start.elapsed() >= timeout {
            return Err(failure);
        }
        std::thread::sleep(REDIAL);
    }
}
