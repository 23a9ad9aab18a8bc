//! The OpenAI-compatible server. HTTP runs on a thread of its own, and the schedulers stay on the caller's.

mod answer;
mod driver;
mod error;
mod metrics;
mod request;
mod routes;
mod stops;
mod trace;
mod twin;

use std::net::TcpListener;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Result;
use axum::serve::ListenerExt;
use driver::{Command, Driver, Mailbox};
use metrics::Metrics;
use routes::Shared;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Notify, Semaphore};
pub(crate) use trace::TraceWriter;
pub(crate) use twin::{Simulated, Twin};

use crate::real::{Preprocessor, Text};
use crate::report::tell;

/// How long clients have to read what is left, once the last request has ended.
const GRACE: Duration = Duration::from_secs(5);

/// What is served.
pub(crate) struct Model {
    /// The first is its own.
    pub(crate) names: Vec<String>,
    pub(crate) vocab: usize,
    pub(crate) max_model_len: u32,
    pub(crate) drafts: u32,
    pub(crate) stop_tokens: Vec<u32>,
    pub(crate) text: Text,
    pub(crate) preprocessor: Option<Preprocessor>,
    pub(crate) is_simulated: bool,
}

pub(crate) struct Options {
    pub(crate) key: Option<String>,
    pub(crate) max_requests: u32,
    pub(crate) trace: Option<TraceWriter>,
}

async fn either([first, second]: &mut [Signal; 2]) {
    tokio::select! { _ = first.recv() => {}, _ = second.recv() => {} }
}

/// Serves until SIGTERM or SIGINT and then until the running requests have ended, or a second signal comes. Returns
/// how many requests there were.
pub(crate) fn serve(
    listener: TcpListener,
    twin: Box<dyn Twin>,
    model: Model,
    options: Options,
) -> Result<u64> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .max_blocking_threads(8)
        .enable_all()
        .build()?;
    let (_context, (sender, commands), address) =
        (runtime.enter(), mpsc::channel(), listener.local_addr()?);
    let mut signals = [
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    ];
    let shared = Arc::new(Shared {
        metrics: Metrics::new(&model.names[0]),
        mailbox: Mailbox {
            sender,
            wake: twin.waker(),
        },
        seats: Arc::new(Semaphore::new(options.max_requests as usize)),
        key: options.key,
        next_id: 0.into(),
        model,
    });
    listener.set_nonblocking(true)?;
    let listener =
        tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| _ = stream.set_nodelay(true));
    let (own, closing) = (shared.clone(), Arc::new(Notify::new()));
    let server = axum::serve(listener, routes::router(own.clone()))
        .with_graceful_shutdown(closing.clone().notified_owned());
    let http = runtime.spawn(server.into_future());
    runtime.spawn(async move {
        either(&mut signals).await;
        tell("Letting the running requests finish; a second signal stops at once.");
        closing.notify_one();
        let drained = async {
            let _all = own.seats.acquire_many(options.max_requests).await;
            tokio::time::sleep(GRACE).await;
        };
        tokio::select! { _ = http => {}, () = drained => {}, () = either(&mut signals) => {} }
        own.mailbox.send(Command::Quit);
    });
    tell(format_args!("Listening on http://{address}"));
    let served = Driver::new(twin, &shared.model, &shared.metrics, options.trace).run(&commands);
    // Time for those who are cut off to hear of it.
    std::thread::sleep(Duration::from_millis(50));
    served
}
