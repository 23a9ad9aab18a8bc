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
//! | `routes.rs` | HTTP | Checks the key, the size of the body and the length of the queue |
//! | `request.rs`, `chat.rs` | HTTP | Parse the body, and tokenize the prompt |
//! | `handle.rs` | Both | Carries requests and cancellations to the twin, and outputs back |
//! | `dispatcher.rs`, `output.rs` | The twin's | Submit the request, and turn its tokens into text |
//! | `response.rs` | HTTP | Writes the outputs as JSON, whole or as server-sent events |

mod api_error;
mod chat;
mod dispatcher;
mod handle;
mod images;
mod metrics;
mod model;
mod output;
mod request;
mod response;
mod routes;
mod server;
mod stops;
mod tokenizer;
mod trace;

pub use images::{ImageProcessor, Media, MediaError};
pub use model::ServedModel;
pub use server::{Server, ServerError, ServerOptions};
pub use tokenizer::{Tokenizer, TokenizerError};
pub use trace::TraceWriter;
