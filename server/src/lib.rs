//! An OpenAI-compatible [`Server`] for any [`Twin`](twinfer_engine::Twin), and the [`Tokenizer`] and
//! [`ImageProcessor`] that turn text and image files into a prompt.
//!
//! ```no_run
//! use std::net::TcpListener;
//! use std::path::Path;
//!
//! use twinfer_engine::Engine;
//! use twinfer_model::{EngineSettings, ModelSpec};
//! use twinfer_server::{ServedModel, Server, ServerOptions, Tokenizer};
//!
//! fn serve(engine: &mut Engine, spec: &ModelSpec, settings: &EngineSettings) -> Result<(), Box<dyn std::error::Error>> {
//!     let tokenizer = Tokenizer::open(Path::new("path/to/checkpoint"))?;
//!     let model = ServedModel::new(vec!["my-model".into()], spec, settings, None, tokenizer);
//!     let listener = TcpListener::bind("127.0.0.1:8000")?;
//!     let server = Server::start(listener, engine, model, ServerOptions::default())?;
//!     println!("Listening on http://{}", server.address());
//!     server.run()?;
//!     Ok(())
//! }
//! ```
//!
//! HTTP runs on a thread of its own, and the twin stays on the caller's. A request passes through these files:
//!
//! | File | Thread | Job |
//! |---|---|---|
//! | `connections.rs` | HTTP | Accepts the connection, and closes it once it has gone quiet |
//! | `routes.rs`, `guard.rs`, `queue.rs`, `body.rs` | HTTP | Check the key and the length of the queue, and read the body |
//! | `prepare.rs`, `lane.rs` | HTTP | Hand the long steps to other threads, and end them if the client has gone |
//! | `request/`, `template/` | A lane's | Parse the body, render a chat, and tokenize the prompt |
//! | `format/` | A lane's | Compiles the grammar of a structured answer or a forced tool call |
//! | `images.rs`, `image_file.rs` | A lane's | Place the pictures in the prompt, and decode them |
//! | `app.rs`, `handoff.rs` | HTTP | Submit it whole, or as its `kv_transfer_params` ask |
//! | `handle.rs` | Both | Carries requests and cancellations to the twin, and outputs back |
//! | `dispatcher.rs`, `output.rs` | The twin's | Submit the request, and turn its tokens into text |
//! | `answer/` | HTTP | Splits a chat's text into reasoning, content and tool calls |
//! | `response/` | HTTP | Writes the outputs as JSON, whole or as server-sent events |
//!
//! Workers in several processes add these:
//!
//! | File | Job |
//! |---|---|
//! | `peer/`, `transfers.rs` | Move a cache from a prefill worker to a decode worker |
//! | `front/` | Routes requests to the workers |
//! | `protocol.rs`, `worker_routes.rs`, `reporter.rs` | What a front asks of a worker, and the worker's answers |

mod answer;
mod api_error;
mod app;
mod body;
mod budget;
mod connections;
mod dispatcher;
mod format;
mod front;
mod gguf_tokenizer;
mod guard;
mod handle;
mod handoff;
mod http_client;
mod image_file;
mod images;
mod lane;
mod lifecycle;
mod long_text;
mod media;
mod metric_factory;
mod metrics;
mod model;
mod output;
mod peer;
mod prepare;
mod protocol;
mod queue;
mod reporter;
mod request;
mod response;
mod routes;
mod server;
mod stops;
mod template;
mod timeouts;
mod tokenizer;
mod tokenizer_files;
mod trace;
mod transfers;
mod vocabulary;
mod worker_routes;

pub use images::ImageProcessor;
pub use media::{Media, MediaError};
pub use model::ServedModel;
pub use server::{Server, ServerError, ServerOptions};
pub use tokenizer::{Tokenizer, TokenizerError};
pub use trace::TraceWriter;

// For the package `twinfer` alone, and promised to nobody.
#[doc(hidden)]
pub use {
    front::{Front, FrontOptions, PromptLimits, RoleOptions},
    peer::{PeerOptions, TransferTerms, check_nixl, random_id},
};
