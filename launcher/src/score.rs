//! `rowferry score`.

use anyhow::Result;
use rowferry_cluster::supervisor::ending_signals;
use rowferry_ctr::ModelConfig;
use rowferry_ctr::trained::{Follower, Notice, TrainedModel};
use rowferry_scoring::{Options, Server};
use signal_hook::iterator::Signals;

use crate::arguments::Score;
use crate::listening::threads;
use crate::tuning::return_freed_memory;

pub(crate) fn run(arguments: &Score) -> Result<u8> {
    arguments.server.start_log();
    let (listener, access) = arguments.server.open("query the model")?;
    let folder = arguments.model.folder_within(&arguments.memory)?;
    let (follower, model) = if arguments.follow {
        let mut warn = |notice| {
            if let Notice::PassedOver(why) = notice {
                tracing::warn!("{why}");
            }
        };
        let (follower, model) = Follower::start(&folder, &mut warn)?;
        (Some(follower), model)
    } else {
        (None, TrainedModel::load(&folder, &ModelConfig::read(&folder.path)?)?)
    };
    return_freed_memory();
    let mut signals = Signals::new(ending_signals())?;
    let (address, step) = (listener.local_addr()?, model.step());
    let options =
        Options { token: access.token, tls: access.tls, threads: threads(arguments.threads) };
    let server = Server::start(model, listener, options)?;
    tracing::info!("serving step {step}, listening on {address}");
    if let Some(follower) = follower {
        server.follow(follower, return_freed_memory)?;
    }
    signals.forever().next();
    server.stop();
    tracing::info!("stopped");
    Ok(0)
}
