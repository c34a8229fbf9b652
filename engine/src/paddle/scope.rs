//! Named variables, some of which are still on their way.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use rowferry_kernels::Executor;
use rowferry_kernels::cuda::Pinned;
use rowferry_serialization::Envelope;

use crate::{CudaTensor, Error, Place, Result, Variable};

/// The outcome of some work that runs, or will run, in the background.
pub(super) type Op<T> = Shared<BoxFuture<'static, Result<T>>>;

#[derive(Clone)]
pub(super) enum Entry {
    Host(Op<Variable>),
    Gpu(Arc<CudaTensor>),
}

/// What a [`Client`](super::Client) sends from and receives into.
///
/// A call takes a variable as it is at that moment, or as an earlier call will leave it. So a name
/// can be set again at once.
#[derive(Default)]
pub struct Scope {
    pub(super) entries: HashMap<String, Entry>,
    /// What was received since the last fetch barrier.
    pub(super) received: HashMap<String, Op<Variable>>,
    pub(super) delivered: HashMap<(String, usize), Op<Arc<CudaTensor>>>,
}

fn absent(name: &str) -> Error {
    Error::invalid(format!("the scope has no variable {name:?}; set or get it first"))
}

impl Scope {
    /// An empty scope.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn replace(&mut self, name: &str, entry: Entry) {
        self.received.remove(name);
        self.delivered.retain(|(delivered, _), _| delivered != name);
        self.entries.insert(name.to_owned(), entry);
    }

    /// Sets a variable on the host.
    pub fn set(&mut self, name: &str, variable: impl Into<Variable>) {
        self.replace(name, Entry::Host(std::future::ready(Ok(variable.into())).boxed().shared()));
    }

    /// Sets a variable on a GPU. A call that needs it waits for what is on its stream at that call.
    pub fn set_cuda(&mut self, name: &str, tensor: CudaTensor) {
        self.replace(name, Entry::Gpu(Arc::new(tensor)));
    }

    /// A copy of a variable on the host. It waits for the call that receives it.
    pub fn get(&self, name: &str) -> Result<Variable> {
        match self.entries.get(name).ok_or_else(|| absent(name))? {
            Entry::Host(op) => futures_executor::block_on(op.clone()),
            Entry::Gpu(tensor) => download(tensor)?(),
        }
    }

    /// The values of a variable on a GPU. It waits for the fetch barrier that delivers them, and they
    /// are there for the work that is queued next on that GPU's default stream.
    pub fn get_cuda(&self, name: &str, place: Place) -> Result<Arc<CudaTensor>> {
        let delivery = match (self.entries.get(name).ok_or_else(|| absent(name))?, place) {
            (Entry::Gpu(tensor), _) if tensor.place() == place => return Ok(tensor.clone()),
            (_, Place::Cuda(ordinal)) => self.delivered.get(&(name.to_owned(), ordinal)),
            _ => None,
        };
        let elsewhere = || {
            Error::invalid(format!(
                "{name:?} is not at {place:?}; give that GPU to the fetch barrier"
            ))
        };
        futures_executor::block_on(delivery.ok_or_else(elsewhere)?.clone())
    }

    /// A variable for a call. One of the threads of `executor` waits for its GPU.
    pub(super) fn input(
        &self,
        name: &str,
        executor: Arc<Executor>,
    ) -> Result<BoxFuture<'static, Result<Variable>>> {
        Ok(match self.entries.get(name).ok_or_else(|| absent(name))? {
            Entry::Host(op) => op.clone().boxed(),
            Entry::Gpu(tensor) => wait_for_gpu(executor, download(tensor)?).boxed(),
        })
    }
}

/// Queues a copy to the host. The result waits for it.
fn download(tensor: &CudaTensor) -> Result<impl FnOnce() -> Result<Variable> + use<>> {
    let dtype = tensor.dtype();
    let shape = tensor.shape().to_vec();
    let arriving = Pinned::start_receiving(tensor.span).map_err(Error::from_cuda)?;
    Ok(move || {
        let bytes = bytes::Bytes::copy_from_slice(&arriving.wait().map_err(Error::from_cuda)?);
        let variable =
            Envelope::dense("", dtype, &shape, bytes).and_then(|dense| dense.to_variable());
        variable.map_err(Error::cannot("read a tensor from its GPU"))
    })
}

/// Runs what may wait for a GPU on a thread that no other call needs.
pub(super) async fn wait_for_gpu<T: Send + 'static>(
    executor: Arc<Executor>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    executor.spawn(move || drop(sender.send(work())));
    receiver.await.map_err(Error::cannot("wait for a GPU"))?
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.entries.keys()).finish()
    }
}
