//! A trainer's calls on one server, Paddle's or ours.

use std::error::Error;
use std::time::{Duration, Instant};

use rowferry_pserver::transport::{ClientError, endpoint, root_cause, unary};
use rowferry_serialization::bytes_of;
use rowferry_serialization::sendrecv::variable_message::Type;
use rowferry_serialization::sendrecv::{VarType, VariableMessage};
use rowferry_tensor::Variable;
use tonic::Code;
use tonic::transport::Channel;

use crate::message::{ForPaddle, MESSAGE_BYTES, SERVICE, message_of, variable_of};
use crate::names;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

type Result<T> = std::result::Result<T, ClientError>;

/// No call is ever repeated: a server would count a barrier or a gradient twice.
#[derive(Clone)]
pub struct Connection {
    channel: Channel,
    address: String,
    trainer: u32,
    timeout: Duration,
}

impl Connection {
    /// Waits up to `timeout` for the server to listen. Each call then gets as long.
    pub async fn open(address: &str, trainer: u32, timeout: Duration) -> Result<Self> {
        let endpoint = endpoint("http", address)?;
        let start = Instant::now();
        loop {
            match endpoint.connect().await {
                Ok(channel) => {
                    return Ok(Self { channel, address: address.to_owned(), trainer, timeout });
                }
                Err(_) if start.elapsed() < timeout => tokio::time::sleep(RETRY_PAUSE).await,
                Err(why) => {
                    let why = format!(
                        "the server at {address} cannot be reached ({}); check that it runs",
                        root_cause(&why)
                    );
                    return Err(ClientError::new(Code::Unavailable, why));
                }
            }
        }
    }

    fn error(&self, code: Code, name: &str, why: impl std::fmt::Display) -> ClientError {
        ClientError::new(code, format!("{name} on the server at {}: {why}", self.address))
    }

    fn request_for(&self, name: &str) -> VariableMessage {
        let trainer_id = self.trainer.into();
        VariableMessage { varname: name.to_owned(), trainer_id, ..VariableMessage::default() }
    }

    /// Makes any call. Paddle's server answers some with no message at all.
    pub async fn call(
        &self,
        method: &str,
        message: VariableMessage,
    ) -> Result<Option<VariableMessage>> {
        let name = message.varname.clone();
        let path = format!("/{SERVICE}/{method}");
        let exchange = async {
            let body =
                unary::call(self.channel.clone(), &path, Default::default(), &ForPaddle(message))
                    .await?;
            unary::receive_up_to(body, MESSAGE_BYTES).await
        };
        let Ok(answer) = tokio::time::timeout(self.timeout, exchange).await else {
            let why = format!(
                "no answer in {:.0?}; another trainer may have stopped, or missed a barrier",
                self.timeout
            );
            return Err(self.error(Code::DeadlineExceeded, &name, why));
        };
        answer.map_err(|status| {
            let why = status.source().map_or(status.message().to_owned(), root_cause);
            self.error(status.code(), &name, why)
        })
    }

    async fn fetch(&self, method: &str, request: VariableMessage) -> Result<Variable> {
        let name = request.varname.clone();
        let reply =
            self.call(method, VariableMessage { out_varname: name.clone(), ..request }).await?;
        let reply =
            reply.ok_or_else(|| self.error(Code::NotFound, &name, "it has no such variable"))?;
        variable_of(reply).map_err(|why| self.error(Code::Internal, &name, why))
    }

    /// Sends a gradient, or a change in geo mode.
    pub async fn send(&self, name: &str, variable: Variable) -> Result<()> {
        let message = message_of(name, variable)
            .map_err(|why| self.error(Code::InvalidArgument, name, why))?;
        if message.serialized.len() + message.rows.len() >= MESSAGE_BYTES {
            let why = "it is over the 2 GiB of a message; split it";
            return Err(self.error(Code::InvalidArgument, name, why));
        }
        // Paddle's server cannot read SelectedRows with no rows.
        if message.dims.first() == Some(&0) && message.r#type() == VarType::SelectedRows {
            return Ok(());
        }
        let message = VariableMessage { trainer_id: self.trainer.into(), ..message };
        self.call("SendVariable", message).await.map(drop)
    }

    /// Reads a whole parameter.
    pub async fn get(&self, name: &str) -> Result<Variable> {
        self.fetch("GetVariable", self.request_for(name)).await
    }

    /// Reads a row of `table` for each id.
    pub async fn prefetch(&self, table: &str, ids: Vec<u64>) -> Result<Variable> {
        let request = VariableMessage {
            data_type: Type::Int64.into(),
            dims: vec![ids.len() as i64, 1],
            serialized: bytes_of(ids),
            table_name: table.to_owned(),
            ..self.request_for(&format!("{table}@PREFETCH"))
        };
        self.fetch("PrefetchVariable", request).await
    }

    /// This trainer has sent all its gradients.
    pub async fn batch_barrier(&self) -> Result<()> {
        self.call("SendVariable", self.request_for(names::BATCH_BARRIER)).await.map(drop)
    }

    /// This trainer has read all its parameters.
    pub async fn fetch_barrier(&self) -> Result<()> {
        self.call("GetVariable", self.request_for(names::FETCH_BARRIER)).await.map(drop)
    }

    /// This trainer leaves.
    pub async fn complete(&self) -> Result<()> {
        self.call("SendVariable", self.request_for(names::COMPLETE)).await.map(drop)
    }
}
