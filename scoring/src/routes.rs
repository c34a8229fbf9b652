//! Answers one request.

use std::sync::Arc;
use std::time::Instant;

use http::{HeaderValue, Method, Request, StatusCode, header};
use hyper::body::Incoming;
use parking_lot::Mutex;
use rowferry_pserver::transport::Connection;
use serde_json::json;
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

use crate::body;
use crate::metrics::Metrics;
use crate::reply::{self, Reply, last_refusal, refusal, with_header};
use crate::workers::Workers;

const SCORE: &str = "/v1/score";
const HEALTH: &str = "/health";
const METRICS: &str = "/metrics";

pub(crate) struct Routes {
    pub token: Option<String>,
    pub workers: Workers,
    pub metrics: Arc<Metrics>,
    /// The model's, which are kept here so that no I/O thread waits for its lock.
    pub fields: Mutex<Vec<String>>,
    pub room: Arc<Semaphore>,
}

impl Routes {
    pub(crate) async fn answer(
        &self,
        request: Request<Incoming>,
        connection: &Connection,
    ) -> Reply {
        let has_access = self.has_access(&request);
        if has_access {
            connection.trust();
        }
        let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
        let reply = match request.uri().path() {
            HEALTH if is_read => {
                reply::json(&json!({"status": "ok", "step": self.metrics.step.get()}))
            }
            METRICS if is_read && has_access => self.render_metrics(),
            SCORE if request.method() == Method::POST => self.score(request, has_access).await,
            METRICS if is_read => unauthorized(),
            SCORE => wrong_method("POST"),
            HEALTH | METRICS => wrong_method("GET"),
            _ => refusal(
                StatusCode::NOT_FOUND,
                format!("there is only POST {SCORE}, GET {HEALTH} and GET {METRICS}"),
            ),
        };
        // A connection that has not shown the token would be cut in the middle of a later request.
        if has_access { reply } else { with_header(reply, header::CONNECTION, "close") }
    }

    fn has_access(&self, request: &Request<Incoming>) -> bool {
        let Some(token) = &self.token else { return true };
        let shown =
            request.headers().get(header::AUTHORIZATION).map_or(&[][..], HeaderValue::as_bytes);
        shown.split_at_checked("Bearer ".len()).is_some_and(|(scheme, shown)| {
            scheme.eq_ignore_ascii_case(b"Bearer ")
                && shown.trim_ascii().ct_eq(token.as_bytes()).into()
        })
    }

    async fn score(&self, request: Request<Incoming>, has_access: bool) -> Reply {
        let start = Instant::now();
        let encoding = request.headers().get(header::CONTENT_ENCODING);
        let reply = if !has_access {
            unauthorized()
        } else if encoding.is_some_and(|encoding| encoding != "identity") {
            last_refusal(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "the body is compressed; send plain JSON",
            )
        } else {
            match body::read(request.into_body(), &self.room).await {
                Ok(body) => self.workers.score(body).await,
                Err(refusal) => refusal,
            }
        };
        if reply.status().is_success() {
            self.metrics.seconds.observe(start.elapsed().as_secs_f64());
        }
        self.metrics.requests.with_label_values(&[reply.status().as_str()]).inc();
        reply
    }

    fn render_metrics(&self) -> Reply {
        match self.metrics.render(&self.fields.lock()) {
            Ok(text) => reply::of_type(prometheus::TEXT_FORMAT, text.into_bytes()),
            Err(why) => refusal(StatusCode::INTERNAL_SERVER_ERROR, why),
        }
    }
}

fn unauthorized() -> Reply {
    let why = "the token is wrong or missing; send the header `Authorization: Bearer TOKEN`";
    with_header(refusal(StatusCode::UNAUTHORIZED, why), header::WWW_AUTHENTICATE, "Bearer")
}

fn wrong_method(right: &'static str) -> Reply {
    let reply = refusal(StatusCode::METHOD_NOT_ALLOWED, format!("this path takes {right}"));
    with_header(reply, header::ALLOW, right)
}
