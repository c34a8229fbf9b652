//! The thread pool, and the three ways to give it work.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use rayon::{ThreadPool, ThreadPoolBuilder};

/// Fewer values than this take about as long as waking a thread.
const LEAST_VALUES_PER_THREAD: usize = 1 << 16;

type Task = Box<dyn FnOnce() + Send>;

/// A budget of compute threads. Results never depend on its size.
pub struct Executor {
    pool: Option<ThreadPool>,
    installers: Mutex<Vec<Arc<Installer>>>,
}

/// A thread that is inside [`Executor::install`].
struct Installer {
    queue: Sender<Task>,
    /// Each of its tasks holds a clone.
    load: Arc<()>,
}

impl Executor {
    /// Does everything on the calling thread.
    pub const fn serial() -> Self {
        Self { pool: None, installers: Mutex::new(Vec::new()) }
    }

    pub fn new(threads: usize) -> io::Result<Self> {
        Self::named("rf-compute", threads)
    }

    pub fn named(name: &'static str, threads: usize) -> io::Result<Self> {
        let builder = ThreadPoolBuilder::new().thread_name(|_| name.to_owned());
        let pool = builder.num_threads(threads.max(1)).build().map_err(io::Error::other)?;
        Ok(Self { pool: Some(pool), ..Self::serial() })
    }

    /// The most threads that work on one pass, its caller included.
    pub fn threads(&self) -> usize {
        self.pool.as_ref().map_or(1, ThreadPool::current_num_threads)
    }

    pub(super) fn threads_for(&self, values: usize) -> usize {
        self.threads().min(values / LEAST_VALUES_PER_THREAD).max(1)
    }

    /// Runs `program` on one of the threads, where rayon's calls use all of them.
    ///
    /// That thread will wait for spawned tasks, and may be the only one. So the caller, which
    /// would be idle, runs such tasks in its place.
    pub fn install<T: Send>(&self, program: impl FnOnce() -> T + Send) -> T {
        let Some(pool) = self.pool.as_ref().filter(|pool| pool.current_thread_index().is_none())
        else {
            return program();
        };
        let (queue, tasks) = mpsc::channel::<Task>();
        let installer = Arc::new(Installer { queue, load: Arc::default() });
        self.installers.lock().push(installer.clone());
        let mut outcome = None;
        pool.in_place_scope(|scope| {
            scope.spawn(|_| {
                let installer = installer;
                outcome = Some(catch_unwind(AssertUnwindSafe(program)));
                self.installers.lock().retain(|other| !Arc::ptr_eq(other, &installer));
            });
            for task in tasks {
                task();
            }
        });
        outcome.expect("the scope has ended").unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Runs `task` in the background. It may wait for a lock. If it panics, it is only dropped.
    pub fn spawn(&self, task: impl FnOnce() + Send + 'static) {
        let task = || drop(catch_unwind(AssertUnwindSafe(task)));
        let Some(pool) = &self.pool else { return task() };
        let installers = self.installers.lock();
        let has_free_threads = pool.current_num_threads() > installers.len();
        let is_idle = |installer: &Installer| Arc::strong_count(&installer.load) == 1;
        let Some(installer) = installers.last().filter(|last| is_idle(last) || !has_free_threads)
        else {
            return pool.spawn(task);
        };
        let load = installer.load.clone();
        let counted = move || {
            task();
            drop(load);
        };
        installer.queue.send(Box::new(counted)).expect("a listed queue has its receiver");
    }

    /// Calls `work` on each of `tasks`, which together go through about `values`.
    ///
    /// The caller works too, and takes on nothing else meanwhile, so it may hold a lock.
    pub fn for_each<T>(
        &self,
        values: usize,
        tasks: impl Iterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
    ) {
        let helpers = self.threads_for(values) - 1;
        let Some(pool) = self.pool.as_ref().filter(|_| helpers > 0) else {
            return tasks.for_each(work);
        };
        let tasks = Mutex::new(tasks);
        let next = || tasks.lock().next();
        share(pool, helpers, &|| std::iter::from_fn(next).for_each(&work));
    }

    /// Like `for_each`, but starts no more tasks after one has failed.
    pub fn try_for_each<T>(
        &self,
        values: usize,
        tasks: impl Iterator<Item = T> + Send,
        work: impl Fn(T) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        let failure = OnceLock::new();
        self.for_each(values, tasks.take_while(|_| failure.get().is_none()), |task| {
            if let Err(error) = work(task) {
                failure.get_or_init(|| error);
            }
        });
        match failure.into_inner() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }
}

/// Runs `work` on this thread, and on as many of the `helpers` as become free before it is done.
///
/// A rayon scope would wait for busy helpers, and meanwhile run other tasks under the caller's lock.
fn share(pool: &ThreadPool, helpers: usize, work: &(dyn Fn() + Sync)) {
    let panic = Mutex::new(None);
    let work = || {
        if let Err(caught) = catch_unwind(AssertUnwindSafe(work)) {
            *panic.lock() = Some(caught);
        }
    };
    // SAFETY: helpers use the reference only under `offer`'s read lock, and this function, which
    // cannot unwind before that, takes it away under the write lock.
    let lent =
        unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(&work) };
    let offer = Arc::new(RwLock::new(Some(lent)));
    for _ in 0..helpers {
        let offer = offer.clone();
        pool.spawn(move || {
            if let Some(offer) = offer.try_read()
                && let Some(work) = *offer
            {
                work();
            }
        });
    }
    work();
    *offer.write() = None;
    if let Some(caught) = panic.lock().take() {
        resume_unwind(caught);
    }
}
