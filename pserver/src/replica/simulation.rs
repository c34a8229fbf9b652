//! Real clients and shards on a virtual clock, over a network that the seed disturbs.
//!
//! A call takes a few milliseconds each way, and a fault comes at any of those. So faults fall between
//! any two messages of a round, of an edit and of a copy.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rowferry_kernels::{Executor, mix64};
use rowferry_serialization::{Envelope, bytes_of};
use rowferry_tensor::DType;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::{Arbiter, Event, ReplicaMap, Replicated, Route, answer};
use crate::host::InlineCompute;
use crate::proto::{self, Caller, Combine, Precision, Rule};
use crate::{
    Address, Client, Contribution, Gradient, Lookup, PendingCall, Replication, Selection, Settings,
    Shard, Storage,
};

const SERVERS: usize = 3;
const WORKERS: usize = 2;
const STEPS: u64 = 60;
const PATIENCE: Duration = Duration::from_millis(200);
/// Sends have several parts.
pub(crate) const PART_BYTES: usize = 600;

/// A server in one of its lives, or a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Node {
    number: usize,
    life: u64,
}

#[derive(Default)]
struct Trouble {
    lives: [u64; SERVERS],
    down: BTreeSet<usize>,
    frozen: BTreeSet<usize>,
    /// From and to.
    cut: BTreeSet<(usize, usize)>,
}

impl Trouble {
    fn is_dead(&self, Node { number, life }: Node) -> bool {
        number < SERVERS && (self.lives[number] != life || self.down.contains(&number))
    }

    fn is_open(&self, from: usize, to: usize) -> bool {
        !self.frozen.contains(&from)
            && !self.frozen.contains(&to)
            && !self.cut.contains(&(from, to))
    }
}

struct World {
    random: Mutex<u64>,
    shards: Mutex<Vec<Arc<Shard>>>,
    trouble: watch::Sender<Trouble>,
    /// The map, and why the job has failed if it has.
    map: watch::Sender<(ReplicaMap, Option<String>)>,
    copies: Mutex<u64>,
}

tokio::task_local!(static HERE: (Arc<World>, Node));

fn empty_shard() -> Arc<Shard> {
    Shard::new(None, Storage::None, Arc::new(Executor::serial()))
}

fn addresses(servers: usize) -> Vec<String> {
    (0..servers).map(|server| format!("host:{server}")).collect()
}

impl World {
    fn below(&self, bound: u64) -> u64 {
        let mut random = self.random.lock();
        *random += 1;
        mix64(*random) % bound
    }

    async fn wait_up_to(&self, milliseconds: u64) {
        sleep(Duration::from_millis(self.below(milliseconds + 1))).await;
    }

    async fn until(&self, is_so: impl FnMut(&Trouble) -> bool) {
        let _ = self.trouble.subscribe().wait_for(is_so).await;
    }

    /// A message that is held up arrives late, and is never lost.
    async fn travel(&self, from: usize, to: usize) {
        self.wait_up_to(if self.below(200) == 0 { 100 } else { 2 }).await;
        self.until(|trouble| trouble.is_open(from, to)).await;
    }

    fn apply(&self, event: Event) {
        *self.copies.lock() += u64::from(matches!(event, Event::CaughtUp { .. }));
        self.map.send_modify(|(map, failure)| {
            if let Err(why) = map.apply(event) {
                failure.get_or_insert(why);
            }
        });
    }

    /// Each worker hears of the map a little late.
    fn arbiter(self: &Arc<Self>) -> Arc<Arbiter> {
        let world = self.clone();
        let arbiter = Arbiter::new(SERVERS, move |event| {
            let world = world.clone();
            tokio::spawn(async move {
                world.wait_up_to(5).await;
                world.apply(event);
            });
        });
        let (world, told, mut map) = (self.clone(), arbiter.clone(), self.map.subscribe());
        tokio::spawn(async move {
            while map.changed().await.is_ok() {
                let places = map.borrow().0.places.clone();
                world.wait_up_to(20).await;
                told.places.send_replace(places);
            }
        });
        arbiter
    }

    /// Troubles one server after another. With `waits`, the next has its turn once the job is safe.
    async fn disturb(self: Arc<Self>, waits: bool) {
        let mut server = 0;
        loop {
            self.wait_up_to(60).await;
            let is_safe = self.map.borrow().0.places.iter().all(|place| place.has_backup);
            // No shard needs a server that is being copied to, so that one may be hit again.
            let places = self.map.borrow().0.places.clone();
            let is_spare = |shard: usize, replica| {
                !places[shard].has_backup && places[shard].primary != replica
            };
            let is_spare = is_spare(server, 0) && is_spare((server + SERVERS - 1) % SERVERS, 1);
            if is_safe || !waits {
                server = self.below(SERVERS as u64) as usize;
            } else if !is_spare {
                continue;
            }
            let epochs = Vec::from_iter(places.iter().map(|place| place.epoch));
            self.trouble_once(server).await;
            // Until someone has called it, nobody knows what the server has lost.
            let has_moved = |(map, _): &(ReplicaMap, _)| {
                [server, (server + SERVERS - 1) % SERVERS]
                    .iter()
                    .all(|&it| map.places[it].epoch > epochs[it] + 1)
            };
            let _ = timeout(3 * PATIENCE, self.map.subscribe().wait_for(has_moved)).await;
        }
    }

    async fn trouble_once(&self, server: usize) {
        let other = self.below((SERVERS + WORKERS) as u64) as usize;
        let kind = self.below(5);
        self.trouble.send_modify(|trouble| match kind {
            0 | 1 => drop(trouble.down.insert(server)),
            2 => drop(trouble.frozen.insert(server)),
            3 => trouble.cut.extend([(server, other), (other, server)]),
            _ => trouble.cut.extend([(other, server)]),
        });
        if kind == 0 {
            self.apply(Event::ServerEnded { server, how: "killed".to_owned() });
        }
        self.wait_up_to(2 * PATIENCE.as_millis() as u64).await;
        if kind < 2 {
            self.shards.lock()[server] = empty_shard();
        }
        self.trouble.send_modify(|trouble| {
            trouble.lives[server] += u64::from(kind < 2);
            *trouble = Trouble { lives: trouble.lives, ..Trouble::default() };
        });
    }
}

/// Takes the place of a gRPC channel that is made within a simulation.
#[derive(Clone)]
pub(crate) struct Wire {
    world: Arc<World>,
    from: Node,
    to: usize,
}

fn broken(why: io::ErrorKind) -> Status {
    Status::from_error(Box::new(io::Error::from(why)))
}

impl Wire {
    pub(crate) fn to(address: &str) -> Option<Self> {
        let to = address.strip_prefix("host:")?.parse().ok()?;
        HERE.try_with(|(world, from)| Self { world: world.clone(), from: *from, to }).ok()
    }

    /// Boxed, since a server's answer may call another.
    pub(crate) fn call<C: Replicated>(
        &self,
        route: Route,
        request: C,
    ) -> BoxFuture<'static, Result<C::Reply, Status>> {
        Box::pin(self.clone().carry(route, request))
    }

    async fn carry<C: Replicated>(self, route: Route, request: C) -> Result<C::Reply, Status> {
        let Self { world, from, to } = self;
        let callee = Node { number: to, life: world.trouble.borrow().lives[to] };
        let is_gone = |trouble: &Trouble| trouble.is_dead(from) || trouble.is_dead(callee);
        if is_gone(&world.trouble.borrow()) {
            world.wait_up_to(2).await;
            return Err(broken(io::ErrorKind::ConnectionRefused));
        }
        let shard = world.shards.lock()[to].clone();
        let carrier = world.clone();
        let (mut sender, reply) = tokio::sync::oneshot::channel();
        tokio::spawn(HERE.scope((world.clone(), callee), async move {
            carrier.travel(from.number, to).await;
            // A server learns only some time later that its caller has given up.
            let cancelled = async {
                sender.closed().await;
                carrier.travel(from.number, to).await;
            };
            let outcome = tokio::select! {
                biased;
                outcome = answer(&shard, route, request, None) => outcome,
                () = cancelled => return,
            };
            carrier.travel(to, from.number).await;
            let _ = sender.send(outcome);
        }));
        let is_open = |it: &Trouble| it.is_open(from.number, to) && it.is_open(to, from.number);
        let silence = async {
            while {
                world.until(|trouble| !is_open(trouble)).await;
                timeout(PATIENCE, world.until(is_open)).await.is_ok()
            } {}
        };
        let outcome = tokio::select! {
            biased;
            () = world.until(is_gone) => Err(broken(io::ErrorKind::ConnectionReset)),
            outcome = reply => outcome.expect("the task answers a caller that waits"),
            () = silence => Err(broken(io::ErrorKind::TimedOut)),
        };
        world.until(|trouble| !trouble.frozen.contains(&from.number)).await;
        outcome
    }
}

async fn done<T>(call: PendingCall<T>) -> Result<T, String> {
    loop {
        match call.wait_for(Duration::ZERO) {
            Some(outcome) => return outcome.map_err(|error| error.to_string()),
            None => sleep(Duration::from_millis(1)).await,
        }
    }
}

fn tables() -> [Arc<proto::Table>; 2] {
    let table = |name: &str, rule: Rule| proto::Table {
        name: name.to_owned(),
        width: 3,
        rule: rule.into(),
        ..proto::Table::default()
    };
    let ageing = proto::Table { min_count: 2, max_age: Some(6), ..table("ageing", Rule::Adagrad) };
    [ageing, table("drifting", Rule::Momentum)].map(Arc::new)
}

async fn read(client: &Client, table: &Arc<proto::Table>, ids: &[u64]) -> Result<Vec<f32>, String> {
    let selection = Arc::new(Selection::new(ids, client.shards()));
    let (lookup, fetched) = Lookup::new(table.clone(), selection.clone(), Precision::F32);
    client.prefetch(vec![lookup]);
    let rows = done(fetched).await?.into_values().unwrap();
    Ok(selection.index().iter().flat_map(|&at| &rows[3 * at as usize..][..3]).copied().collect())
}

/// Returns all that the worker has read, and at last the tables' digests.
async fn work(client: &Client, worker: usize, seed: u64) -> Result<Vec<u128>, String> {
    let tables = tables();
    let mut channel = client.exchange_channel("barrier".to_owned());
    let mut seen = Vec::new();
    for table in &tables {
        done(client.declare((**table).clone())).await?;
    }
    for step in 0..STEPS {
        let draw = |n: u64| mix64(seed << 32 | step << 16 | (worker as u64) << 8 | n);
        let ids = Vec::from_iter((0..90).map(|n| draw(n) % 300));
        let selection = Arc::new(Selection::new(&ids, client.shards()));
        let mut gradients = Vec::new();
        for table in &tables {
            let rows = read(client, table, selection.ids()).await?;
            seen.push(table.to_spec()?.digest(selection.ids(), &rows));
            let values: Vec<f32> = rows.iter().map(|row| row - 1.0 - step as f32).collect();
            let optimizer = proto::Optimizer {
                rule: table.rule,
                lr: 0.1,
                eps: 1e-8,
                momentum: 0.9,
                ..Default::default()
            };
            let (table, selection) = (table.clone(), selection.clone());
            gradients.push(Gradient::new(
                table,
                optimizer,
                selection,
                values.into(),
                Precision::F32,
            ));
        }
        let mut meet = async |value: u64| {
            let slice = Envelope::dense("", DType::I64, &[1], bytes_of(vec![value >> 2])).unwrap();
            let slices = vec![slice; client.shards()];
            let sums =
                channel.exchange(Combine::Sum, 1.0, slices).await.map_err(|it| it.to_string())?;
            Ok::<_, String>(sums[sums.len() - 1][0].values::<i64>().unwrap()[0] as u128)
        };
        let contribution = Contribution { optimizer: String::new(), weight: 1.0, gradients };
        if step % 3 == 0 {
            seen.push(done(client.hold(contribution, false)).await?.squares.to_bits().into());
            done(client.commit(String::new(), Some(0.5), Vec::new())).await?;
        } else {
            done(client.send(contribution, Vec::new())).await?;
        }
        if step % 4 == 0 {
            // Another worker must see these edits, whichever primary it still believes in.
            if worker == step as usize / 4 % WORKERS {
                let some = |ids| Selection::new(ids, client.shards());
                done(client.set(tables[1].clone(), some(&ids[..1]), vec![7.0; 3], false)).await?;
                done(client.delete(tables[0].clone(), some(&ids[..30]))).await?;
            }
            seen.push(meet(draw(99)).await?);
        }
    }
    for table in &tables {
        seen.push(done(client.summarize(&table.name)).await?.digest);
    }
    Ok(seen)
}

fn settings(worker: usize) -> Settings {
    Settings::new(
        Some((Caller { job: 1, incarnation: 0 }, worker, WORKERS)),
        "",
        Duration::from_secs(600),
    )
}

async fn run(clients: &[Client], seed: u64) -> Result<Vec<Vec<u128>>, String> {
    let workers = clients.iter().enumerate().map(|(worker, client)| work(client, worker, seed));
    futures_util::future::try_join_all(workers).await
}

/// The same job on one shard in the workers' own process.
async fn expected(seed: u64) -> Vec<Vec<u128>> {
    let (shard, runtime) = (empty_shard(), tokio::runtime::Handle::current());
    let client =
        |worker| Client::new(vec![Address::Local(shard.clone())], settings(worker), &runtime);
    let clients: Vec<Client> = (0..WORKERS).map(|worker| client(worker).unwrap()).collect();
    done(clients[0].join()).await.unwrap();
    run(&clients, seed).await.unwrap()
}

/// Returns how the job ended, and how many copies it made.
async fn simulate(seed: u64, waits: bool) -> (Result<Vec<Vec<u128>>, String>, u64) {
    let world = Arc::new(World {
        random: Mutex::new(seed << 32),
        shards: Mutex::new((0..SERVERS).map(|_| empty_shard()).collect()),
        trouble: watch::Sender::default(),
        map: watch::Sender::new((ReplicaMap::new(addresses(SERVERS)), None)),
        copies: Mutex::new(0),
    });
    let mut clients = Vec::new();
    for worker in 0..WORKERS {
        let replication = Some(Replication { arbiter: world.arbiter(), patience: PATIENCE });
        let addresses = addresses(SERVERS).into_iter().map(Address::Remote).collect();
        let settings = Settings { replication, ..settings(worker) };
        let here = (world.clone(), Node { number: SERVERS + worker, life: 0 });
        let connect = || Client::new(addresses, settings, &tokio::runtime::Handle::current());
        clients.push(HERE.sync_scope(here, connect).unwrap());
        done(clients[worker].join()).await.unwrap();
    }
    clients[0].keep_alive(|| true);
    tokio::spawn(world.clone().disturb(waits));
    let mut map = world.map.subscribe();
    let outcome = tokio::select! {
        biased;
        failed = map.wait_for(|(_, failure)| failure.is_some()) => Err(failed.unwrap().1.clone().unwrap()),
        outcome = run(&clients, seed) => outcome,
    };
    (outcome, *world.copies.lock())
}

/// Counts the ways in which the jobs ended.
fn outcomes(seeds: std::ops::Range<u64>, waits: bool) -> BTreeMap<&'static str, u64> {
    let _inline = InlineCompute::begin();
    let mut counts = BTreeMap::new();
    for seed in seeds {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let runtime = runtime.unwrap();
        let (outcome, copies) = runtime.block_on(simulate(seed, waits));
        *counts.entry("copies").or_default() += copies;
        match outcome {
            Ok(seen) => assert!(seen == runtime.block_on(expected(seed)), "seed {seed}"),
            Err(why) => {
                assert!(!waits && why.contains("both copies of shard"), "seed {seed}: {why}");
                *counts.entry("lost").or_default() += 1;
            }
        }
    }
    counts
}

#[test]
fn one_loss_at_a_time_ends_at_the_result_of_one_process() {
    assert!(outcomes(0..25, true)["copies"] > 150);
}

#[test]
fn losses_that_overlap_end_at_that_result_or_name_the_shard_that_is_lost() {
    assert!((1..25).contains(&outcomes(1000..1025, false)["lost"]));
}

#[test]
#[ignore = "slow"]
fn so_do_many_more_seeds() {
    assert!(outcomes(25..300, true)["copies"] > 1500);
    assert!(outcomes(1025..1300, false)["lost"] > 0);
}
