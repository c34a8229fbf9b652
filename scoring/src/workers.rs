//! The threads that score. Each takes one request from its text to its reply.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use http::StatusCode;
use parking_lot::{Mutex, RwLock};
use rowferry_ctr::trained::{Scorer, TrainedModel, to_score};
use rowferry_dataset::{BadRequest, Coverage};
use rowferry_kernels::Executor;
use serde::Serialize;
use tokio::sync::oneshot;

use crate::body::Body;
use crate::metrics::Metrics;
use crate::reply::{self, Reply, refusal};

/// A request that has waited for so long is not worth the time that it would take from later ones.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

struct Task {
    body: Body,
    since: Instant,
    reply: oneshot::Sender<Reply>,
}

pub(crate) struct Workers {
    tasks: Sender<Task>,
    _threads: Vec<Executor>,
}

#[derive(Serialize)]
struct Scores {
    scores: Vec<f32>,
    step: u64,
}

impl Workers {
    pub(crate) fn start(
        count: usize,
        model: &Arc<RwLock<TrainedModel>>,
        metrics: &Arc<Metrics>,
    ) -> io::Result<Self> {
        let (tasks, queue) = channel();
        let queue = Arc::new(Mutex::new(queue));
        let start = |_| {
            // In a shared pool, a thread could start a second request under the first one's lock.
            let thread = Executor::named("rf-score", 1)?;
            let (queue, model, metrics) = (queue.clone(), model.clone(), metrics.clone());
            thread.spawn(move || work(&queue, &model, &metrics));
            Ok(thread)
        };
        Ok(Self { tasks, _threads: (0..count).map(start).collect::<io::Result<_>>()? })
    }

    pub(crate) async fn score(&self, body: Body) -> Reply {
        let (reply, replied) = oneshot::channel();
        let _ = self.tasks.send(Task { body, since: Instant::now(), reply });
        let failed =
            |_| refusal(StatusCode::INTERNAL_SERVER_ERROR, "scoring failed; see the server's log");
        replied.await.unwrap_or_else(failed)
    }
}

fn work(queue: &Mutex<Receiver<Task>>, model: &RwLock<TrainedModel>, metrics: &Metrics) {
    let mut scorer = Scorer::default();
    let next = || queue.lock().recv().ok();
    for Task { body, since, reply } in
        std::iter::from_fn(next).filter(|task| !task.reply.is_closed())
    {
        let answer = || match since.elapsed() > LONGEST_WAIT {
            true => {
                refusal(StatusCode::SERVICE_UNAVAILABLE, "the server is overloaded; try again soon")
            }
            // The lock is what makes a request see one step.
            false => score(&body.bytes, &model.read(), &mut scorer, metrics),
        };
        match catch_unwind(AssertUnwindSafe(answer)) {
            Ok(answer) => drop(reply.send(answer)),
            Err(_) => scorer = Scorer::default(),
        }
    }
}

fn score(body: &[u8], model: &TrainedModel, scorer: &mut Scorer, metrics: &Metrics) -> Reply {
    let batch = match model.requests().read(body) {
        Ok(batch) => batch,
        Err(why @ BadRequest::Invalid(_)) => return refusal(StatusCode::BAD_REQUEST, why),
        Err(why @ BadRequest::TooLarge(_)) => return refusal(StatusCode::PAYLOAD_TOO_LARGE, why),
    };
    let scores = scorer.logits(model, &batch).and_then(|(logits, has_rows)| {
        let columns = &model.config().columns;
        let mut coverage = Coverage::new(columns);
        coverage.add(&batch, &has_rows);
        metrics.add_coverage(&columns.fields, coverage.sums());
        *metrics.disk.lock() = model.table().disk_usage();
        metrics.rows.inc_by(logits.len() as u64);
        logits.into_iter().map(to_score).collect()
    });
    match scores {
        Ok(scores) => reply::json(&Scores { scores, step: model.step() }),
        Err(why) => refusal(StatusCode::INTERNAL_SERVER_ERROR, why),
    }
}
